"""Jobs on IBM Spectrum LSF and its relatives."""

from airflow_torchx.schedulers.lsf.adapter import LsfScheduler

ADAPTER = LsfScheduler
