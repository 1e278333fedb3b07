"""Environments that real uv builds, for jobs on `local`."""

import json
import logging
import os
import shutil
import signal
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from uv import find_uv_bin

from airflow_torchx.backends import planning
from airflow_torchx.client.garbage import collector_for
from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.hooks import TorchXHook
from airflow_torchx.runtime.venvs import builds, indexes
from airflow_torchx.transport.base import LocalTransport
from tests.labs import run, wait_until
from tests.requirements.wheels import serve, wheel

PROJECT = """[project]
name = "trainer"
version = "1"
readme = "ABSENT.md"
requires-python = ">=3.8"
dependencies = ["greeting"]
"""


class Site:
    def __init__(self, folder):
        self.root, self.dags = folder / "root", folder / "dags"
        (self.dags / "trainer").mkdir(parents=True)

    def hook(self, **cfg):
        return TorchXHook(
            scheduler="local", cfg={"job_root": self.root, "python": sys.executable, **cfg}, folder=self.dags
        )

    def submit(self, requirements, line="greeting", cfg=None, **params):
        hook = self.hook(**cfg or {})
        return hook.submit(entrypoint="sh", args=["-c", line], requirements=requirements, **params)

    def run(self, *args, **params):
        status = self.submit(*args, **params).wait(timeout=120)
        assert not status.error, status.error
        return status.to_dict()["logs"]["worker/0"].splitlines()

    @property
    def builds(self):
        return sorted(self.root.glob("store/*.venv/*/*.claim"))


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))  # `gc` also cleans the default job root.
    return Site(tmp_path)


def test_jobs_that_ask_at_once_share_one_build_and_a_later_one_makes_no_extra_call(site, index, monkeypatch):
    line = 'greeting; echo "${PATH%%:*}"; python3 -c "import pytest, words; print(words.__file__)"'
    with ThreadPoolExecutor() as pool:
        first, *others = pool.map(lambda _: site.run(["greeting<2"], line), range(4))
    (claim,) = site.builds
    assert others == [first] * 3
    assert first[:2] == ["greeting 1.0", f"{claim.with_suffix('')}/bin"]
    assert first[2].startswith(str(claim.parent))

    calls, call = [], LocalTransport.call
    monkeypatch.setattr(LocalTransport, "call", lambda *args, **kwargs: calls.append(args) or call(*args, **kwargs))
    index.requests.clear()
    site.submit(None, "true")
    plain = len(calls)
    (site.dags / "requirements.txt").write_text("# The same, said differently\r\ngreeting<2  # Not yet\r\n")
    site.submit("requirements.txt")
    assert (len(calls), index.requests, site.builds) == (2 * plain, [], [claim])


def test_a_requirement_that_does_not_resolve_is_refused_in_the_resolvers_words_until_it_does(site, index):
    with pytest.raises(InvalidJob, match=r"^the requirements cannot be installed: No solution.*greeting>=3"):
        site.submit(["greeting>=3"])
    assert not list(site.root.glob("jobs/*/*.json"))
    index.add("greeting", "3.0")
    assert site.run(["greeting>=3"]) == ["greeting 3.0"]


def test_a_build_that_went_silent_on_another_host_is_not_used_even_if_it_finishes(tmp_path):
    build, claim = builds.Build(f"{tmp_path}/1"), tmp_path / "1.claim"
    claim.write_text(json.dumps(["another host", 1, "token"]))
    assert build.state() == builds.RUNNING
    os.utime(claim, (0, claim.stat().st_mtime - 2 * builds.SILENCE))
    assert build.state() == builds.KILLED
    (tmp_path / "1").mkdir()
    build.end(builds.READY)
    assert (build.state(), (tmp_path / "1").exists()) == (builds.KILLED, False)


def test_a_killed_build_is_made_again_and_so_is_one_that_the_site_purged(site, index):
    index.open.clear()
    with ThreadPoolExecutor() as pool:
        output = pool.submit(site.run, ["greeting"])
        wait_until(lambda: index.asked_for_wheel, "the download")
        (killed,) = site.builds
        os.killpg(json.loads(killed.read_text())[1], signal.SIGKILL)
        index.open.set()
        assert output.result() == ["greeting 2.0"]
    assert (len(site.builds), killed.with_suffix("").exists()) == (2, False)
    (site.builds[1].with_suffix("") / "pyvenv.cfg").unlink()
    assert (site.run(["greeting"]), len(site.builds)) == (["greeting 2.0"], 3)


def test_a_project_gets_the_newest_versions_and_a_lock_its_own_also_from_the_sites_mirror(site, index, monkeypatch):
    (site.dags / "trainer/pyproject.toml").write_text(PROJECT)
    with serve(site.dags.parent / "laptop") as laptop:
        run(
            find_uv_bin(),
            "lock",
            "--project",
            site.dags / "trainer",
            "--default-index",
            laptop.url,
            "--no-cache",
            "-p",
            sys.executable,
        )
        shutil.copytree(laptop.folder, index.folder, dirs_exist_ok=True)
        index.add("greeting", "3.0")
        laptop.requests.clear()
        assert site.run("pyproject.toml", workspace="trainer") == ["greeting 3.0"]
        assert site.run("uv.lock", workspace="trainer") == ["greeting 2.0"]
        assert not laptop.requests

        with zipfile.ZipFile(index.folder / "words/words-1.0-py3-none-any.whl", "a") as changed:
            changed.writestr("extra.py", "")
        assert site.run("trainer/uv.lock", cfg={"job_root": site.root / "changed"}) == ["greeting 2.0"]
        assert not list(site.root.glob("changed/store/*.venv/**/extra.py"))
        laptop.requests.clear()

        monkeypatch.delenv("PIP_INDEX_URL")
        assert site.run("trainer/uv.lock", cfg={"job_root": site.root / "other"}) == ["greeting 2.0"]
        assert laptop.asked_for_wheel


def test_a_lock_for_another_python_is_refused(site, index):
    (site.dags / "pyproject.toml").write_text(PROJECT.replace(">=3.8", "<3.8"))
    package = '[[package]]\nname = "trainer"\nversion = "1"\nsource = { virtual = "." }\n'
    (site.dags / "uv.lock").write_text(f'version = 1\nrequires-python = "<3.8"\n{package}')
    with pytest.raises(InvalidJob, match=r"incompatible.*<3\.8"):
        site.submit("uv.lock")


def test_wheels_in_the_workspace_are_installed_and_so_is_a_changed_one(site):
    (site.dags / "trainer/requirements.txt").write_text("-r base.txt\ngreeting\n")
    (site.dags / "trainer/base.txt").write_text("--no-index\n--find-links ./wheels\n")
    for version in ("1.0", "2.0"):
        wheel(site.dags / "trainer/wheels", "greeting", version)
        assert site.run("requirements.txt", workspace="trainer") == [f"greeting {version}"]


@pytest.mark.parametrize("named_in", ["pip.conf", "requirements", "secret_env", "a wheel"])
def test_an_indexs_password_is_used_and_is_left_nowhere(site, tmp_path, monkeypatch, caplog, named_in):
    caplog.set_level(logging.INFO)
    with serve(tmp_path / "private", password="s3cret-of-the-index") as private:
        (tmp_path / "pip.conf").write_text(f"[global]\nindex-url = {private.url_with_password}\n")
        url = private.url_with_password
        option = {
            "requirements": [f"--index-url {url}"],
            "secret_env": [f"--index-url {url.replace(private.password, '${TOKEN}')}"],
            "a wheel": [f"--index-url {url}", f"words @ {url}/words/words-1.0-py3-none-any.whl"],
        }.get(named_in, [])
        secret_env = {"TOKEN": private.password} if named_in == "secret_env" else None
        monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull if option else str(tmp_path / "pip.conf"))
        assert site.run([*option, "greeting"], secret_env=secret_env) == ["greeting 2.0"]
        with pytest.raises(InvalidJob, match="absent") as refusal:
            site.submit([*option, "absent"], secret_env=secret_env)
        request = site.hook().dryrun(entrypoint="true", requirements=[*option, "greeting"])
    assert "+ greeting==2.0" in caplog.text
    assert private.password not in caplog.text + str(refusal.value) + request

    def holders():
        return run("sh", "-c", 'grep -rl "$0" "$1"; true', private.password, site.root).strip()

    wait_until(lambda: not holders(), "the plan's deletion")


def test_the_setups_python_is_used_and_its_packages_come_after_the_requirements(site, index, tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "module")
    (next((tmp_path / "module").glob("lib/*/site-packages")) / "cuda.py").touch()
    (tmp_path / "old").mkdir()
    (tmp_path / "old/greeting.py").write_text("def main(): print('the module hides it')")
    setup = f"source {tmp_path}/module/bin/activate; export PYTHONPATH={tmp_path}/old; sleep 600 & true"
    assert site.run(["greeting"], "greeting; python -c 'import cuda'", cfg={"setup": setup}) == ["greeting 2.0"]
    site.run(["greeting"], "! python -c 'import cuda'")
    assert len(site.builds) == 2
    with pytest.raises(InvalidJob, match=r'cfg\["setup"\] failed: false.*build_in_job'):
        site.submit(["greeting"], cfg={"setup": "false"})


def test_on_ray_the_nodes_packages_count_as_installed_while_they_satisfy(site, index, tmp_path, monkeypatch):
    planned = planning._requirements_plan
    monkeypatch.setattr(planning, "_requirements_plan", lambda *args: {**planned(*args), "on_ray": True})
    python = tmp_path / "image/bin/python3"
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "image")

    def install(version):
        run(find_uv_bin(), "pip", "install", "--no-cache", "-p", python, wheel(tmp_path / "built", "words", version))

    def versions(*requirements):
        return site.run(list(requirements), "greeting; words", cfg={"python": python})

    install("0.9+cuda")
    assert versions("greeting") == ["greeting 2.0", "words 0.9+cuda"]
    assert versions("greeting", "words>=1") == ["greeting 2.0", "words 1.0"]
    assert run(tmp_path / "image/bin/words").strip() == "words 0.9+cuda"
    install("3.0")
    site.submit(["greeting"], cfg={"python": python}).wait(timeout=120)
    assert len(site.builds) == 3


def test_pips_options_that_uv_ignores_in_a_file_reach_it_as_variables():
    variables = indexes.variables_for_uv({}, {"trusted-host": "a"}, "", "--pre\n--trusted-host b:8080\ntorch\n")
    assert variables == {"UV_PRERELEASE": "allow", "UV_INSECURE_HOST": "a b:8080"}


def test_the_items_of_a_sweep_share_one_build(site, index):
    line = 'echo "\\"$(greeting) ${item}\\"" >$TORCHX_RESULT_FILE'
    status = site.submit(["greeting"], line, each=["a", "b", "c"], num_replicas=2).wait(timeout=120)
    assert (status.error, len(site.builds)) == (None, 1)
    assert status.result == [f"greeting 2.0 {item}" for item in "abc"]


def test_a_build_in_the_job_is_shared_by_its_replicas_and_its_failure_is_the_jobs(site, index):
    index.open.clear()
    job = site.submit(["greeting"], cfg={"build_in_job": True}, num_replicas=2)
    index.open.set()
    logs = job.wait(timeout=120).to_dict()["logs"]
    assert (["greeting 2.0" in text.splitlines() for text in logs.values()], len(site.builds)) == ([True] * 2, 1)
    error = site.submit(["absent"], cfg={"build_in_job": True}).wait(timeout=120).error
    assert "No solution" in error["message"]
    assert "absent" in error["message"]


def test_pip_fetches_uv_for_a_host_that_cannot_run_the_workers(site, index, tmp_path, monkeypatch):
    monkeypatch.setattr("airflow_torchx.backends.disk_store.uv_program", lambda: b"\x7fELF for another CPU")
    with zipfile.ZipFile(wheel(tmp_path / "wheels", "uv"), "w") as archive:
        archive.writestr("uv-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: uv\nVersion: 1.0\n")
        archive.writestr("uv-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr("uv-1.0.dist-info/RECORD", "")
        archive.write(find_uv_bin(), "uv-1.0.data/scripts/uv")
    env = {"PIP_FIND_LINKS": str(tmp_path / "wheels"), "PATH": "/no/uv"}
    assert not site.hook().submit(entrypoint="greeting", requirements=["greeting"], env=env).wait(timeout=120).error
    assert "pip fetches one" in site.builds[0].with_suffix(".log").read_text()


def test_gc_collects_only_the_environments_that_no_job_uses(site, index):
    site.run(["words"], "words")
    running = site.submit(["greeting"], "sleep 300")
    collector = collector_for(site.hook().client)

    def collect():
        deleted, errors = collector.delete(collector.find(0, checkpoints=False, needed=lambda _: ()), 0)
        assert not errors
        return [each.kind for each in deleted]

    assert collect().count("environment") == 1
    (claim,) = site.builds
    assert run(Path(claim.with_suffix(""), "bin/greeting")).strip() == "greeting 2.0"
    running.cancel()
    running.wait(timeout=120)
    assert {"environment", "uv", "package cache"} <= set(collect())
    assert not list(site.root.glob("store/*"))
