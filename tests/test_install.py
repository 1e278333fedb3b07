"""The provider as users get it: built, installed far from the checkout, and run by Airflow's own command line."""

import json
import os
import re
import shutil
import sys
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.labs import ROOT, run
from tests.labs.dagtest import migrated_database

pytestmark = [pytest.mark.install, pytest.mark.slow]


@dataclass
class Site:
    """A virtual environment with Airflow in it, and a copy of our source beside it."""

    folder: Path

    def shell(self, script):
        venv = self.folder / "venv"
        env = {"PATH": f"{venv}/bin:{os.environ['PATH']}", "VIRTUAL_ENV": str(venv), "PYTHONPATH": ""}
        return run("bash", "-ec", script, env={**env, "PYTHONDONTWRITEBYTECODE": ""}, cwd=self.folder)

    def pins(self):
        return set(self.shell("uv pip freeze").splitlines())

    def assert_provider_is_listed(self):
        providers = json.loads(self.shell("airflow providers list --output json").splitlines()[-1])
        assert "airflow-provider-torchx" in {provider["package_name"] for provider in providers}

    def assert_demo_runs(self):
        output = self.shell("bash dags_examples/demo.sh airflow_home")
        assert re.search(r"\[worker/1\] step=300 loss=", output)
        for stage in ("prepare", "train", "evaluate"):
            assert re.search(rf"{stage} +SUCCEEDED +local://", output)
        assert '{"models": 2, "accuracy": ' in output


@pytest.fixture(scope="module")
def site_with_airflow(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("site"))
    for name in ("dags_examples", "source/airflow_torchx"):
        shutil.copytree(ROOT / Path(name).name, site.folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, site.folder / "source")
    (site.folder / "airflow_home").mkdir()
    shutil.copy(migrated_database(), site.folder / "airflow_home/airflow.db")
    site.shell("cd source; git init -q; git add .; git -c user.name=t -c user.email=t@example.com commit -qm Source")
    site.shell(f"uv build -q --wheel --out-dir . source; uv venv -q --seed --python '{sys.executable}' venv")
    site.shell(f"uv pip install -q apache-airflow=={version('apache-airflow')} 'urllib3>=2'")
    site.shell("uv pip freeze > constraints.txt")
    return site


@pytest.fixture
def site(site_with_airflow):
    site_with_airflow.shell("uv pip sync -q constraints.txt")
    return site_with_airflow


def follow_the_manual(site, tool, source):
    """Run the manual's recipe for installing beside Airflow's pins, with `source` in place of the dot."""
    manual = (ROOT / "docs/installation.md").read_text()
    commands = re.search(rf"With {tool}\b.*?```bash\n(.*?)```", manual, re.DOTALL)[1]
    pins = site.pins()
    site.shell(re.sub(r" \.$", f" {source}", commands, flags=re.MULTILINE))
    assert pins < site.pins()
    site.assert_provider_is_listed()


def test_the_wheel_runs_the_demo_without_torch_or_ray(site):
    site.shell("uv pip install -q *.whl")
    assert not {pin for pin in site.pins() if pin.startswith(("torch==", "ray=="))}
    site.assert_provider_is_listed()
    site.assert_demo_runs()


def test_pip_installs_from_a_git_url_beside_airflows_pins_and_the_demo_runs(site):
    follow_the_manual(site, "pip", "git+file://$PWD/source")
    assert site.shell("pip check | grep -v urllib3 || true") == ""
    site.assert_demo_runs()


def test_uv_installs_beside_airflows_pins(site):
    follow_the_manual(site, "uv", "*.whl")
