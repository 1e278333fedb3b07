"""A task's life cycle: submit or adopt a job, watch it, recover and report. Nothing here imports Airflow."""
