#!/usr/bin/env bash
# Run demo.py through a throw-away Airflow whose home is $1, showing only what the tasks say.
set -euo pipefail

mkdir -p "${1:?usage: demo.sh AIRFLOW_HOME}"
AIRFLOW_HOME=$(cd "$1" && pwd)
AIRFLOW__CORE__DAGS_FOLDER=$(cd "$(dirname "$0")" && pwd)
export AIRFLOW_HOME AIRFLOW__CORE__DAGS_FOLDER
export AIRFLOW__CORE__LOAD_EXAMPLES=False
export AIRFLOW__LOGGING__LOGGING_LEVEL=WARNING
export AIRFLOW__LOGGING__NAMESPACE_LEVELS="py.warnings=ERROR airflow_torchx=INFO airflow.task.operators.airflow_torchx=INFO"
export AIRFLOW__LOGGING__LOG_FORMAT="%(message)s"

echo "Starting Airflow in $AIRFLOW_HOME"
airflow db migrate >"$AIRFLOW_HOME/migrate.log" 2>&1 || { cat "$AIRFLOW_HOME/migrate.log"; exit 1; }
airflow dags test torchx_demo --conf '{"quick": true}'
