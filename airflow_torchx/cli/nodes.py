"""The ``nodes`` command."""

import sys
import time
from argparse import Namespace
from datetime import datetime, timezone

from airflow_torchx._compat.database import get_variable, set_variable
from airflow_torchx.cli.cluster import get_hook
from airflow_torchx.cli.output import format_age, print_json, print_table
from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.models import quarantine
from airflow_torchx.models.quarantine import BadHost, BadHosts


def nodes(args: Namespace) -> None:
    hook, now = get_hook(args), time.time()
    name = quarantine.variable_name(hook.connection.conn_id if hook.connection else None, hook.cluster.scheduler)
    hosts = _read(name)
    for host in args.release:
        if host not in hosts:
            raise InvalidJob(f"--release={host!r} is not in quarantine; run the command without it to see what is")
    if args.release:
        hosts = {host: entry for host, entry in hosts.items() if host not in args.release}
        set_variable(name, quarantine.encode(hosts), quarantine.DESCRIPTION)
    held = quarantine.in_quarantine(hosts, now)
    if args.output == "json":
        print_json([_as_json(host, entry) for host, entry in held.items()])
    elif args.release:
        print(f"Released {', '.join(args.release)}.")
    elif held:
        print_table([_as_row(host, entry, now) for host, entry in held.items()])
    else:
        print("No host is in quarantine.")


def _read(name: str) -> BadHosts:
    try:
        return quarantine.decode(get_variable(name))
    except ValueError:
        remedy = f"the next failure of a host replaces it, or run `airflow variables delete {name}`"
        print(f"Warning: the list of bad hosts is damaged, and counts as empty; {remedy}", file=sys.stderr)
        return {}


def _as_row(host: str, entry: BadHost, now: float) -> dict[str, object]:
    times = {"failed": f"{format_age(now - entry.failed_at)} ago", "free in": format_age(entry.until - now)}
    return {"host": host, "count": entry.count, **times, "cause": entry.cause}


def _as_json(host: str, entry: BadHost) -> dict[str, object]:
    return {"host": host, **entry.model_dump(), "failed_at": _iso(entry.failed_at), "until": _iso(entry.until)}


def _iso(moment: float) -> str:
    return datetime.fromtimestamp(moment, timezone.utc).isoformat(timespec="seconds")
