"""The provider's metadata. Every Airflow process loads this module, so it imports nothing heavy."""

from typing import Any

from airflow_torchx import __version__


def get_provider_info() -> dict[str, Any]:
    connection_type = {
        "connection-type": "torchx",
        "hook-class-name": "airflow_torchx.hooks.TorchXHook",
        "hook-name": "TorchX",
        "ui-field-behaviour": {
            "hidden-fields": ["schema"],
            "relabeling": {"host": "Login node, or Ray's dashboard", "password": "SSH password, or Ray's token"},
            "placeholders": {
                "host": "Leave empty to run the scheduler's commands on the worker",
                "port": "Leave empty for the default",
            },
        },
        "conn-fields": {
            "scheduler": _field("Scheduler", "local, slurm, lsf, ray, or the name of one of TorchX's own"),
            "cfg": _field("Scheduler options", 'For example {"partition": "h100", "time": "04:00:00"}', "object"),
            "env": _field("Environment", "Variables for every job on this cluster", "object"),
            "default_resource": _field("Default size", 'For example {"cpu": 8, "gpu": 1, "memMB": "32G"}', "object"),
            "prices": _field("Prices", 'For example {"cpu_hour": 0.04, "gpu_hour": 2.5}', "object"),
            "failure_rules": _field(
                "Failure rules",
                'For example [{"exit_code": 75, "kind": "transient"}]',
                "array",
                items={"type": "object"},
            ),
            "key_file": _field("SSH key file", "The path of a private key on the workers and triggerers"),
            "private_key": _field("SSH private key", "The text of a private key", format="password"),
            "certificate": _field("SSH certificate", "The text of the private key's certificate, if it has one"),
            "host_key": _field("SSH host key", "The login node's public key, as in `ssh-ed25519 AAAA...`"),
            "known_hosts": _field("SSH known hosts", "The path of a known_hosts file, if not ~/.ssh/known_hosts"),
            "jump_hosts": _field("SSH jump hosts", "On the way to the login node, as in `user@host:port,...`"),
            "ssh_command": _field(
                "SSH command",
                "Runs on workers, triggerers and the API server in place of the built-in client, "
                "as in `ssh -S ~/.ssh/cm-hpc login.example.org`",
            ),
        },
    }
    return {
        "package-name": "airflow-provider-torchx",
        "name": "TorchX",
        "description": "Run TorchX jobs on Slurm, LSF or Ray from Airflow, and trust the outcome.",
        "versions": [__version__],
        "connection-types": [connection_type],
        "task-decorators": [{"name": "torchx", "class-name": "airflow_torchx.decorators.torchx_task"}],
        "extra-links": ["airflow_torchx.links.TorchXJobLink"],
        "cli": ["airflow_torchx.cli.commands"],
    }


def _field(label: str, description: str, kind: str = "string", **schema: object) -> dict[str, Any]:
    return {"label": label, "description": description, "schema": {"type": [kind, "null"], **schema}}
