"""Airflow's scheduler loads this, so that the workers that it forks need not each import the provider."""

import airflow_torchx.operators
import airflow_torchx.schedulers.slurm  # noqa: F401
