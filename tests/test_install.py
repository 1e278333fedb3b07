"""The provider as users get it: built, installed far from the checkout, and run by Airflow's own command line."""

import json
import os
import re
import shutil
import sys
import sysconfig
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import cache_from_source
from pathlib import Path

import pytest

from tests.labs import ROOT, run
from tests.labs.dagtest import migrated_database

pytestmark = [pytest.mark.install, pytest.mark.slow]

JOB = """
from torchx.schedulers import get_scheduler_factories
from airflow_torchx.hooks import TorchXHook

status = TorchXHook().submit(component="utils.echo", component_args={"msg": "hello"}).wait(120)
print(status.state.name, "release" if "aws_batch" in get_scheduler_factories() else "nightly")
"""


@dataclass
class Site:
    """A virtual environment with Airflow in it, and a copy of our source beside it."""

    folder: Path

    def shell(self, script):
        venv = self.folder / "venv"
        env = {"PATH": f"{venv}/bin:{os.environ['PATH']}", "VIRTUAL_ENV": str(venv), "PYTHONPATH": ""}
        return run("bash", "-ec", script, env={**env, "PYTHONDONTWRITEBYTECODE": ""}, cwd=self.folder)

    def borrow_bytecode(self):
        """Link the bytecode of the tests' own environment into the site, which saves compiling Airflow.

        uv links the sources of both from its cache. Python ignores the bytecode of any source that differs.
        """
        ours = Path(sysconfig.get_path("purelib"))
        (theirs,) = self.folder.glob("venv/lib/*/site-packages")
        for source in theirs.rglob("*.py"):
            compiled = Path(cache_from_source(source))
            with suppress(OSError):  # We lack that module, or the two are on different file systems.
                compiled.parent.mkdir(exist_ok=True)
                compiled.hardlink_to(ours / compiled.relative_to(theirs))

    def pins(self):
        return set(self.shell("uv pip freeze").splitlines())

    def assert_provider_is_listed(self):
        providers = json.loads(self.shell("airflow providers list --output json").splitlines()[-1])
        assert "airflow-provider-torchx" in {provider["package_name"] for provider in providers}

    def follow_the_manual(self, words):
        """Run the commands that follow these words in the manual, with the wheel in place of the dot."""
        manual = (ROOT / "docs/installation.md").read_text()
        commands = re.search(rf"{words}.*?```bash\n(.*?)```", manual, re.DOTALL)[1]
        self.shell("export PIP_COMPILE=0\n" + re.sub(r" \.$", " *.whl", commands, flags=re.MULTILINE))

    def torchx_that_runs_a_job(self):
        """Run a built-in component, and return which TorchX did that."""
        (self.folder / "job.py").write_text(JOB)
        state, torchx = self.shell("python job.py").splitlines()[-1].split()
        assert state == "SUCCEEDED"
        return torchx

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
    site.shell("uv pip freeze > constraints.txt")  # Like Airflow's own file, it pins urllib3 2.
    site.borrow_bytecode()
    return site


@pytest.fixture
def site(site_with_airflow):
    site_with_airflow.shell("uv pip sync -q constraints.txt")
    return site_with_airflow


def test_one_line_installs_under_airflows_constraints_and_changes_no_version(site):
    before = site.pins()
    site.shell('echo "airflow-provider-torchx @ git+file://$PWD/source" > requirements.txt')
    site.shell("pip install -q --no-compile --requirement requirements.txt --constraint constraints.txt; pip check")
    assert before < site.pins()
    assert not {pin for pin in site.pins() if pin.startswith(("torch==", "ray==", "torchx=="))}
    site.assert_provider_is_listed()
    site.assert_demo_runs()


def test_an_install_without_constraints_changes_no_version_either(site):
    before = site.pins()
    site.shell("uv pip install -q *.whl")
    assert before < site.pins()


def test_a_site_with_the_released_torchx_works_after_a_plain_upgrade_and_after_each_recipe(site):
    site.shell("uv pip install -q torchx==0.7.0 *.whl --excludes <(echo torchx-nightly)")
    assert site.torchx_that_runs_a_job() == "release"

    site.follow_the_manual("To stay on 0.7.0")
    assert site.torchx_that_runs_a_job() == "release"

    site.shell("pip install -q --no-compile *.whl")
    assert site.torchx_that_runs_a_job() == "nightly"

    site.follow_the_manual("To move to the nightly build")
    assert site.torchx_that_runs_a_job() == "nightly"
    assert not {pin for pin in site.pins() if pin.startswith("torchx==")}

    site.follow_the_manual("To go back to 0.7.0")
    assert site.torchx_that_runs_a_job() == "release"
