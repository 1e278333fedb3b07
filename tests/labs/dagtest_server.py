"""The far side of `dagtest`: import Airflow once, then fork for each DAG to run."""

import asyncio
import gc
import importlib
import json
import os
import select
import signal
import socket
import sys
import traceback
from collections import defaultdict
from pathlib import Path

from airflow import settings
from airflow.dag_processing.dagbag import BundleDagBag
from airflow.models.renderedtifields import RenderedTaskInstanceFields
from airflow.models.xcom import XComModel
from airflow.sdk.definitions import dag as dag_module
from airflow.sdk.execution_time.supervisor import in_process_api_server
from airflow.utils.session import create_session
from sqlalchemy.orm import configure_mappers


def warm_up():
    for name in ("airflow.sdk.execution_time.task_runner", "airflow.jobs.triggerer_job_runner", "torchx.specs"):
        importlib.import_module(name)
    configure_mappers()
    # The API builds its routes at its first request, which takes longer than most DAGs. This one starts no thread.
    transport = in_process_api_server().atransport
    httpx = sys.modules[type(transport).__module__.partition(".")[0]]  # It is httpx2 since Airflow 3.4.
    asyncio.run(httpx.AsyncClient(transport=transport).get("http://in-process/nothing"))
    gc.freeze()


def become(env):
    """Take on a run's environment, database and log file."""
    os.environ.clear()
    os.environ.update(env)
    os.chdir(env["AIRFLOW_HOME"])
    log = os.open("output.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(log, 1)
    os.dup2(log, 2)
    sys.stdout.reconfigure(line_buffering=True)
    settings.configure_vars()
    settings.reconfigure_orm()


def find_dag(file, dag_id):
    bag = BundleDagBag(dag_folder=file, bundle_path=file.parent, bundle_name="dags-folder", safe_mode=False)
    if bag.import_errors:
        raise ImportError("\n".join(bag.import_errors.values()))
    (dag,) = [dag for dag in bag.dags.values() if dag_id in (None, dag.dag_id)]
    return dag


def map_index_of(ti):
    """The database's model has another name for it since Airflow 3.4."""
    return ti.region_index if hasattr(ti, "region_index") else ti.map_index


def run_dag(dag, conf):
    output = Path("output.log").resolve()
    logs, errors = defaultdict(str), {}
    run_task = dag_module._run_task

    # Airflow prints all tasks' logs in one stream and keeps no exception, so note both around each try.
    def run_task_and_take_notes(*, ti, **kwargs):
        start = output.stat().st_size
        result = run_task(ti=ti, **kwargs)
        logs[ti.task_id, map_index_of(ti)] += output.read_bytes()[start:].decode(errors="replace")
        errors[ti.task_id, map_index_of(ti)] = result and result.error
        return result

    dag_module._run_task = run_task_and_take_notes
    run = dag.test(run_conf=conf)

    def describe(ti, session):
        where = {"run_id": ti.run_id, "dag_ids": ti.dag_id, "task_ids": ti.task_id, "map_indexes": map_index_of(ti)}
        error = errors.get((ti.task_id, map_index_of(ti)))
        return {
            "task_id": ti.task_id,
            "map_index": map_index_of(ti),
            "state": ti.state,
            "tries": ti.try_number,
            "error": error and str(error),
            "error_types": [kind.__name__ for kind in type(error).__mro__] if error else [],
            "xcom": {row.key: row.value for row in session.scalars(XComModel.get_many(**where))},
            "rendered": RenderedTaskInstanceFields.get_templated_fields(ti, session=session) or {},
            "log": logs[ti.task_id, map_index_of(ti)],
        }

    with create_session(scoped=False) as session:
        instances = sorted(run.get_task_instances(session=session), key=lambda ti: (ti.task_id, map_index_of(ti)))
        return {"state": run.state, "tasks": [describe(ti, session) for ti in instances]}


def answer(line):
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        line.sendall(b"%d\n" % os.getpid())
        request = json.loads(line.makefile().readline())
        become(request["env"])
        outcome = run_dag(find_dag(Path(request["file"]), request["dag_id"]), request["conf"])
        line.sendall(json.dumps(outcome).encode() + b"\n")
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stderr.flush()
        os._exit(0)


def serve(state):
    """Serve until stdin closes, which it does when the tests end in any way."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.create_server(str(state / "socket"), family=socket.AF_UNIX) as server:
        (state / "ready").touch()
        while sys.stdin not in select.select([sys.stdin, server], [], [])[0]:
            line, _ = server.accept()
            with line:
                if os.fork() == 0:
                    answer(line)


if __name__ == "__main__":
    warm_up()
    serve(Path(sys.argv[1]))
