"""Defines the commands and their arguments. Every ``airflow`` command loads this, so it imports them lazily."""

# Airflow leaves `Arg` without annotations.
# mypy: allow-untyped-calls

import logging
import os
import sys
from argparse import Namespace
from functools import partial
from importlib import import_module

from airflow.cli.cli_config import ActionCommand, Arg, CLICommand, GroupCommand

from airflow_torchx._compat.process import act_as_service
from airflow_torchx.exceptions import TorchXError
from airflow_torchx.runtime.record import LOGS

_CLUSTER = (
    Arg(("--conn-id",), help="The torchx connection; by default torchx_default, if there is one"),
    Arg(("--scheduler",), help="The scheduler, where no connection or handle names it"),
    Arg(("--cfg",), action="append", default=[], metavar="KEY=VALUE", help="A scheduler option; may be repeated"),
)
_HANDLE = Arg(("handle",), help="The job's handle, such as slurm://airflow/APP_ID")
_OUTPUT = Arg(("-o", "--output"), choices=("table", "json"), default="table", help="The format (default: table)")
_LOGS = (
    Arg(("-f", "--follow"), action="store_true", help="Keep printing until the job ends"),
    Arg(("--role",), help="The role; by default the first"),
    Arg(("--replica",), type=int, default=0, help="The replica's number (default: 0)"),
    Arg(("--item",), type=int, help="The index of an item of a sweep, whose own log is printed instead"),
    Arg(("--stream",), choices=LOGS, default="combined", help="By default, combined"),
    Arg(("--regex",), help="Print only the lines that match"),
)
_ORPHANS = Arg(("--orphans",), action="store_true", help="Only the live jobs that no task is waiting for")
_RELEASE = Arg(("--release",), action="append", default=[], metavar="HOST", help="Free a host; may be repeated")
_GC = (
    Arg(("--older-than",), default="30d", metavar="AGE", help="How long unused, such as 12h or 7d (default: 30d)"),
    Arg(("--checkpoints",), action="store_true", help="Include the default checkpoint folders of those jobs"),
    Arg(("--delete",), action="store_true", help="Delete what is listed. Without it, nothing is changed"),
)
_CHECK = (
    Arg(("--timeout",), default="5m", metavar="TIME", help="How long to wait for the test job (default: 5m)"),
    Arg(("--image",), help="Run the test job in this container image"),
    Arg(("--nodes",), default="1", metavar="N", help="Run it on this many hosts, which must reach each other"),
)
_REPORT = (
    Arg(("--since",), default="7d", metavar="WHEN", help="An age such as 12h, or a date in UTC (default: 7d)"),
    Arg(("--dag-id",), action="append", help="Only this DAG; may be repeated"),
    Arg(("-o", "--output"), choices=("table", "json", "csv"), default="table", help="The format (default: table)"),
)


def commands() -> list[CLICommand]:
    """Return the ``torchx`` group, for Airflow's parser."""
    actions = [
        _action("status", "job.status", "Show a job's state, its replicas and why it failed", _HANDLE, _OUTPUT),
        _action("logs", "job.logs", "Print a replica's log", _HANDLE, *_LOGS),
        _action("cancel", "job.cancel", "Cancel a job, and wait until it has ended", _HANDLE),
        _action("list", "listing.list_jobs", "List the jobs, with their DAG, task and run", _ORPHANS, _OUTPUT),
        _action("nodes", "nodes.nodes", "List the failed hosts that tasks keep off", _RELEASE, _OUTPUT),
        _action("gc", "gc.collect", "List old job folders and workspaces; with --delete, delete them", *_GC, _OUTPUT),
        _action("check", "check.check", "Test a connection step by step, ending with a tiny job", *_CHECK, _OUTPUT),
        ActionCommand("report", "Show what each task's jobs used and cost", partial(_run, "report.report"), _REPORT),
    ]
    return [GroupCommand(name="torchx", help="Manage TorchX jobs and their clusters", subcommands=actions)]


def _action(name: str, function: str, summary: str, *args: Arg) -> ActionCommand:
    return ActionCommand(name=name, help=summary, func=partial(_run, function), args=(*args, *_CLUSTER))


def _run(function: str, args: Namespace) -> None:
    act_as_service()  # Otherwise a hook outside a task does not look for its connection in Airflow's database.
    from airflow_torchx.cli.output import one_line

    # Airflow does this only for commands that take --output. Its warnings would end up in `logs > file`.
    for handler in logging.getLogger().handlers:
        if isinstance(handler, logging.StreamHandler) and handler.stream is sys.stdout:
            handler.setStream(sys.stderr)
    module, _, name = function.partition(".")
    try:
        getattr(import_module(f"airflow_torchx.cli.{module}"), name)(args)
        sys.stdout.flush()
    except TorchXError as error:
        raise SystemExit(f"Error: {one_line(error)}") from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    except BrokenPipeError:  # As under `| head`. Python flushes once more when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
