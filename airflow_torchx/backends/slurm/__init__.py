"""Jobs on Slurm."""

from airflow_torchx.backends.slurm.adapter import SlurmScheduler

ADAPTER = SlurmScheduler
