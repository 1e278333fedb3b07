"""What `requirements` may be, and which of them share an environment."""

import pytest

from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.hooks import TorchXHook
from airflow_torchx.models.read_requirements import with_requirements
from airflow_torchx.runtime.venvs import indexes
from tests.bare import shell, spec

TEXT = "# For training\ngreeting>=1,<2\nwords\n"


def read(value, folder, **env):
    return with_requirements(spec(shell("true", env=env)), value, folder).requirements


@pytest.mark.parametrize(
    "data",
    [TEXT.encode("utf-8-sig"), TEXT.replace("\n", " \r\n\r\n").encode(), TEXT.strip().encode()],
    ids=["BOM", "CRLF", "no last line end"],
)
def test_a_file_as_people_save_it_shares_the_clean_lists_environment(tmp_path, data):
    (tmp_path / "requirements.txt").write_bytes(data)
    assert read("requirements.txt", tmp_path).digest == read(["greeting>=1,<2", "words"], tmp_path).digest


@pytest.mark.parametrize("value", ["['greeting', 'words']", "greeting\nwords", {"words", "greeting"}])
def test_a_list_may_come_from_a_template(tmp_path, value):
    assert read(value, tmp_path).digest == read(["greeting", "words"], tmp_path).digest


def test_another_index_or_included_file_is_another_environment_and_another_password_is_not(tmp_path):
    def digest(included="words", url="https://ci:one@a.example", **env):
        (tmp_path / "base.txt").write_text(included)
        return read([f"--index-url {url}", "-r base.txt"], tmp_path, **env).digest

    assert digest() == digest(url="https://ci:two@a.example") == digest(UV_INDEX_A_PASSWORD="x", SEED="1")
    assert len({digest(), digest("greeting"), digest(url="https://b.example"), digest(UV_PRERELEASE="allow")}) == 4
    assert digest("words==${V}", V="1") != digest("words==${V}", V="2")


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("absent.txt", "there is no .*absent.txt"),
        ("environment.yml", "cannot be installed; give either a list"),
        ("uv.lock", "needs the file .*pyproject.toml"),
        (["-r absent.txt"], "needs the file .*absent.txt"),
        (["-e ."], "not sent to the cluster"),
        (["./wheels/a-1-py3-none-any.whl"], "not sent to the cluster"),
        ([3], "give a list of packages"),
        ({"torch": "2"}, "give a list of packages"),
    ],
)
def test_what_cannot_be_installed_is_refused(tmp_path, value, words):
    for name in ("environment.yml", "uv.lock"):
        (tmp_path / name).touch()
    with pytest.raises(InvalidJob, match=words):
        read(value, tmp_path)


@pytest.mark.parametrize(
    ("cfg", "in_job"),
    [
        ({"setup": "module load python"}, "false"),
        ({"setup": "rm -r $SLURM_TMPDIR/*"}, "true"),
        ({"setup": "echo ${LSB_JOBID}", "build_in_job": False}, "false"),
    ],
)
def test_a_setup_that_needs_a_job_is_not_run_on_the_login_node(cfg, in_job):
    request = TorchXHook(scheduler="local", cfg=cfg).dryrun(entrypoint="true", requirements=["words"])
    assert f'"in_job": {in_job}' in request


@pytest.mark.parametrize(
    ("env", "uv_toml", "requirements", "used"),
    [
        ({}, "", "words", "pips"),
        ({"UV_DEFAULT_INDEX": "uvs"}, "", "words", None),
        ({}, '[[index]]\nurl = "uvs"', "words", None),
        ({}, "", "--index-url own\nwords", None),
    ],
)
def test_pips_index_is_used_unless_uv_or_the_requirements_name_one(env, uv_toml, requirements, used):
    assert indexes.variables_for_uv(env, {"index-url": "pips"}, uv_toml, requirements).get("UV_INDEX_URL") == used
