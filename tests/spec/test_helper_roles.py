"""Bad ``helper_roles`` are refused before anything is queued."""

import pytest

from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.hooks import TorchXHook

APP = {"roles": [{"name": name, "entrypoint": "true"} for name in ("server", "trainer")]}


@pytest.mark.parametrize(
    ("app", "params", "remedy"),
    [
        (APP, {"helper_roles": ["sever"]}, "did you mean 'server'"),
        (APP, {"helper_roles": "server, trainer"}, "has all of the job's roles"),
        (None, {"helper_roles": ["worker"], "entrypoint": "true"}, "describe the job with app"),
    ],
)
def test_the_error_gives_the_remedy(app, params, remedy):
    with pytest.raises(InvalidJob, match=remedy):
        TorchXHook(scheduler="local").dryrun(app, **params)
