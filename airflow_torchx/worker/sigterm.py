from airflow_torchx.task.sigterm import Killed as Killed
