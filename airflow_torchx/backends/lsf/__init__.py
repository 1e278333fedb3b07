"""Jobs on IBM Spectrum LSF and its relatives."""

from airflow_torchx.backends.lsf.adapter import LsfScheduler

ADAPTER = LsfScheduler
