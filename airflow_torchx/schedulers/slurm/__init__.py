"""Jobs on Slurm."""

from airflow_torchx.schedulers.slurm.adapter import SlurmScheduler

ADAPTER = SlurmScheduler
