import json
from typing import NamedTuple

import pytest


class Done(NamedTuple):
    #: None on success; else the exit code, or the line that goes to stderr with code 1.
    error: object
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def connect(monkeypatch, tmp_path):
    """Define the connection `cluster`, with a job root of its own."""

    def define(connection=None, **cfg):
        connection = connection or {"conn_type": "torchx", "extra": {"scheduler": "local"}}
        extra = {**connection["extra"], "cfg": {"job_root": str(tmp_path / "root"), **cfg}}
        monkeypatch.setenv("AIRFLOW_CONN_CLUSTER", json.dumps({**connection, "extra": extra}))

    define()
    return define


@pytest.fixture
def torchx(connect, monkeypatch, capsys):
    """Run `airflow torchx ARGS --conn-id cluster` through Airflow's own parser, in this process."""
    from airflow.cli.cli_parser import get_parser

    monkeypatch.setenv("_AIRFLOW_PROCESS_CONTEXT", "client")  # There is no database to look in.

    def run(command, *argv):
        args = get_parser().parse_args(["torchx", command, "--conn-id", "cluster", *argv])
        capsys.readouterr()
        try:
            args.func(args)
        except SystemExit as exit:
            return Done(exit.code, *capsys.readouterr())
        return Done(None, *capsys.readouterr())

    return run
