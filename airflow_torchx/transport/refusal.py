"""The one error that is the transports' own."""

from __future__ import annotations

from airflow_torchx.exceptions import InvalidJob


class LoginRefused(InvalidJob):
    """A login that has not yet worked in this process failed, in a way that waiting seldom mends.

    That is the end of a submission. To whoever follows a job that exists, it is an outage: the login worked once.
    """
