import pytest
from sqlalchemy import create_engine
from sqlalchemy.orm import Session


@pytest.fixture
def use_database(monkeypatch):
    """Have the report read this SQLite file, and return its engine."""

    def use(path):
        engine = create_engine(f"sqlite:///{path}")
        monkeypatch.setattr("airflow_torchx._compat.stored_jobs.create_session", lambda scoped: Session(engine))
        return engine

    return use


@pytest.fixture
def report(monkeypatch, capsys):
    """Run `airflow torchx report ARGS` through Airflow's own parser, and return what it printed."""
    from airflow.cli.cli_parser import get_parser

    monkeypatch.setenv("_AIRFLOW_PROCESS_CONTEXT", "client")

    def run(*argv):
        args = get_parser().parse_args(["torchx", "report", *argv])
        capsys.readouterr()
        args.func(args)
        return capsys.readouterr()

    return run
