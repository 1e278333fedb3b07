"""Jobs on IBM Spectrum LSF and its relatives."""

from airflow_torchx.backends.lsf.client import LsfClient

CLIENT = LsfClient
