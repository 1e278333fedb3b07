"""The errors that are the transports' own."""

from __future__ import annotations

from airflow_torchx.exceptions import InvalidJob


class LoginRefused(InvalidJob):
    """A login that has not yet worked in this process failed, in a way that waiting seldom mends.

    That is the end of a submission. To whoever follows a job that exists, it is an outage: the login worked once.
    """


class NotAuthenticated(LoginRefused):
    """The host refused the credentials. Too many of these get an account locked, or a worker banned."""
