"""Start a command the way that its framework wants."""

from airflow_torchx.launchers.base import Launcher
from airflow_torchx.launchers.names import apply as apply
from airflow_torchx.launchers.nsys import Nsys
from airflow_torchx.launchers.ray import SlurmRay
from airflow_torchx.launchers.template import SlurmTemplate
from airflow_torchx.launchers.torchrun import FaultTolerance, Torchrun

__all__ = ["FaultTolerance", "Launcher", "Nsys", "SlurmRay", "SlurmTemplate", "Torchrun"]
