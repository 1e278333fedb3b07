"""Slurm's ``cfg`` keys."""

from __future__ import annotations

from pydantic import Field

from airflow_torchx.backends.containers import ContainerOptions


class SlurmOptions(ContainerOptions):
    partition: str | None = Field(None, description="sbatch's `--partition`")
    account: str | None = Field(None, description="sbatch's `--account`")
    qos: str | None = Field(None, description="sbatch's `--qos`")
    constraint: str | None = Field(None, description="sbatch's `--constraint`")
    reservation: str | None = Field(None, description="sbatch's `--reservation`")
    comment: str | None = Field(None, description="sbatch's `--comment`")
    mail_user: str | None = Field(None, description="sbatch's `--mail-user`")
    mail_type: str | None = Field(None, description="sbatch's `--mail-type`")
    sbatch_args: tuple[str, ...] = Field((), description="More options for sbatch, such as `--nice=100`")
    srun_args: tuple[str, ...] = Field((), description="More options for the srun that starts the replicas")
