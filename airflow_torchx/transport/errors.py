"""The errors of a failed login."""

from airflow_torchx.exceptions import InvalidJob


class LoginRefused(InvalidJob):
    """A login that has not yet worked in this process failed, for a reason that a retry is unlikely to fix.

    This fails a submission. For a job that already exists, it counts as an outage, since the login worked once.
    """


class NotAuthenticated(LoginRefused):
    """The host refused the credentials. Too many of these get an account locked, or a worker banned."""
