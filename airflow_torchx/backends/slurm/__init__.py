"""Jobs on Slurm."""

from airflow_torchx.backends.slurm.client import SlurmClient

CLIENT = SlurmClient
