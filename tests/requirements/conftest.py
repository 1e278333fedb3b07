import os

import pytest

from tests.requirements.wheels import serve


@pytest.fixture(autouse=True)
def no_site_settings(monkeypatch, tmp_path):
    """Keep this machine's own indexes out of the builds."""
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    (tmp_path / "uv.toml").touch()
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("UV_CONFIG_FILE", str(tmp_path / "uv.toml"))


@pytest.fixture
def index(tmp_path, monkeypatch, no_site_settings):
    """The site's index, as pip knows it."""
    with serve(tmp_path / "index") as served:
        monkeypatch.setenv("PIP_INDEX_URL", served.url)
        yield served
