"""Which failures in ``setup`` end a job."""

import pytest

from tests.launchers.harness import run

RC = "unalias ll 2>/dev/null\nactivate() { false; export ACTIVE=$1; }\nrefuse() { return 3; }\n"
FILES = {
    "bashrc": "export ACTIVE=base\n[ -f ./aliases ] && . ./aliases\n",
    "profile": "[ -f ./bashrc ] && . ./bashrc\n",
    "interactive": "[[ $- == *i* ]] || return\nexport ACTIVE=prompt\n",
    "activate": 'conda() { ls "$2" || return; }\n. ./bashrc\nconda activate "$@"\n',
    "checked": "[ -d ./missing ] || return 1\n",
}


@pytest.fixture
def job(tmp_path):
    for name, text in {"rc": RC, **FILES}.items():
        (tmp_path / name).write_text(text)
    return {"folder": tmp_path, "entrypoint": "printenv", "args": ["ACTIVE"]}


def test_a_failing_line_inside_a_sourced_file_or_a_function_is_harmless(job):
    assert run(cfg={"setup": "source ./rc\nactivate train"}, **job)["log"] == "train"


def test_a_sourced_file_may_end_at_a_false_condition(job):
    setup = "set -u\nsource ./interactive\n. ./profile\nsource ./bashrc"
    assert run(cfg={"setup": setup}, **job)["log"] == "base"


@pytest.mark.parametrize(
    ("setup", "exit_code", "ending"),
    [
        ("source ./missing\ntrue", 1, "source ./missing (line 1)"),
        ("source ./bashrc; source ./missing\ntrue", 1, "source ./missing (line 1)"),
        ("source ./activate no-such-env\ntrue", 2, "no-such-env (line 1)"),
        ("source ./checked\ntrue", 1, "source ./checked (line 1)"),
        ("source ./bashrc && export ACTIVE=skipped", 1, "its last line returned 1"),
        ("source ./rc\nrefuse\ntrue", 3, "(line 2)"),
        ("cd ./missing && true", 1, "its last line returned 1"),
        ("exit 0", 1, "it ended its shell"),
    ],
)
def test_a_failing_line_of_setup_itself_ends_the_job(job, setup, exit_code, ending):
    error = run(cfg={"setup": setup}, expected="FAILED", **job)["error"]
    assert error["exit_code"] == exit_code
    assert 'cfg["setup"] failed' in error["message"]
    assert error["message"].endswith(ending)


def test_airflows_variables_do_not_come_back_through_bash_env(job, tmp_path, monkeypatch):
    exports = "ACTIVE=yes AIRFLOW__CORE__FERNET_KEY=hunter2 AIRFLOW_MINE=theirs BASH_ENV=$PWD/secrets"
    (tmp_path / "secrets").write_text(f"export {exports}\n")
    monkeypatch.setenv("BASH_ENV", str(tmp_path / "secrets"))
    job |= {"entrypoint": "bash", "args": ["-uc", 'echo "$ACTIVE $AIRFLOW_MINE ${AIRFLOW__CORE__FERNET_KEY-unset}"']}
    cfg = {"setup": "true", "job_root": str(tmp_path / "a $root")}
    assert run(cfg=cfg, env={"AIRFLOW_MINE": "my own"}, **job)["log"] == "yes my own unset"
