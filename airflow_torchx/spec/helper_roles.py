"""Checks ``helper_roles`` against the app."""

from torchx.specs import AppDef

from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.models import parsers


def check_helper_roles(app: AppDef, helper_roles: tuple[str, ...]) -> None:
    """Raise ``InvalidJob`` unless each helper is a role of the app, and some role is left to decide the outcome."""
    roles = [role.name for role in app.roles]
    for name in helper_roles:
        if name not in roles:
            raise InvalidJob(f"helper_roles has {name!r}, which is not a role; {parsers.suggestion(name, roles)}")
    if set(helper_roles) == set(roles):
        raise InvalidJob("helper_roles has all of the job's roles; leave out those whose end is the job's end")
