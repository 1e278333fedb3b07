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
        return run("bash", "-ec", script, env=env, cwd=self.folder)

    def pins(self):
        return set(self.shell("uv pip freeze").splitlines())

    def assert_provider_works(self):
        providers = json.loads(self.shell("airflow providers list --output json").splitlines()[-1])
        assert "airflow-provider-torchx" in {provider["package_name"] for provider in providers}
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


def recipe(tool, source):
    """The commands that the manual gives for installing beside Airflow's pins, with `source` in place of the dot."""
    manual = (ROOT / "docs/installation.md").read_text()
    commands = re.search(rf"With {tool}\b.*?```bash\n(.*?)```", manual, re.DOTALL)[1]
    return re.sub(r" \.$", f" {source}", commands, flags=re.MULTILINE)


def test_the_wheel_runs_the_demo_without_torch_or_ray(site):
    site.shell("uv pip install -q *.whl")
    assert not {pin for pin in site.pins() if pin.startswith(("torch==", "ray=="))}
    site.assert_provider_works()


@pytest.mark.parametrize(("tool", "source"), [("pip", "git+file://$PWD/source"), ("uv", "*.whl")])
def test_the_manuals_recipe_leaves_airflows_pins_alone(site, tool, source):
    pins = site.pins()
    site.shell(recipe(tool, source))
    assert pins < site.pins()
    site.assert_provider_works()
