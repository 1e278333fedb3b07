"""Slurm's ``cfg`` keys."""

from pydantic import Field

from airflow_torchx.backends.containers import ContainerOptions
from airflow_torchx.models.validation import Flags, Text


class SlurmOptions(ContainerOptions):
    partition: Text | None = Field(None, description="sbatch's `--partition`")
    account: Text | None = Field(None, description="sbatch's `--account`")
    qos: Text | None = Field(None, description="sbatch's `--qos`")
    constraint: Text | None = Field(None, description="sbatch's `--constraint`")
    reservation: Text | None = Field(None, description="sbatch's `--reservation`")
    comment: Text | None = Field(None, description="sbatch's `--comment`")
    mail_user: Text | None = Field(None, description="sbatch's `--mail-user`")
    mail_type: Text | None = Field(None, description="sbatch's `--mail-type`")
    sbatch_args: Flags = Field((), description="More options for sbatch, such as `--nice=100`")
    srun_args: Flags = Field((), description="More options for the srun that starts the replicas")
