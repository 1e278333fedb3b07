import pytest

from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.launchers import SlurmTemplate
from tests.launchers.harness import HOSTILE, build, run

REPORT = "import json, os, sys; json.dump([os.environ['NOTE'], *sys.argv[1:]], open('${result_file}', 'w'))"


def test_the_command_arrives_word_for_word_and_stays_text_in_the_templates_quotes(tmp_path):
    template = """#!/bin/bash
set -eu -- other arguments
list=(a b c)
{# A comment. #}export NOTE={{ note | quote }}${#list[@]}
echo "Running {{ command }}"
launch() { bash -c '{{ command }}'; }
launch
"""
    (tmp_path / "site.sh.j2").write_text(template, newline="\r\n")
    launcher = SlurmTemplate(template_path="site.sh.j2", template_vars={"note": "it's $x "})
    pushed = run(folder=tmp_path, entrypoint="python", args=["-c", REPORT, *HOSTILE], launcher=launcher)
    assert pushed["result"] == ["it's $x 3", *HOSTILE]
    assert not (tmp_path / "made").exists()


def test_an_indented_template_runs_on_every_replica_and_keeps_the_exit_code():
    launcher = SlurmTemplate(
        template_inline="""
            #!/bin/sh
            echo "replica $TORCHX_REPLICA_ID"
            [ "$TORCHX_REPLICA_ID" = 0 ] || {{ command }}
        """
    )
    pushed = run(expected="FAILED", entrypoint="sh", args=["-c", "exit 9"], launcher=launcher, num_replicas=2)
    assert (pushed["error"]["replica"], pushed["error"]["exit_code"]) == (1, 9)
    assert "replica 1" in pushed["log"]


def test_directives_and_srun_in_a_template_get_warnings_that_point_to_script(caplog):
    build(entrypoint="true", launcher=SlurmTemplate(template_inline="#SBATCH -N 2\nsrun {{ command }}"))
    assert [(*record.args, "script=" in record.message) for record in caplog.records] == [
        ("#SBATCH", True),
        ("srun", True),
    ]


@pytest.mark.parametrize(
    "template", ['srun bash -lc "cd x; {{ command }}"', "eval {{ command }}", "ssh n1 {{ command }}"]
)
def test_a_template_whose_second_shell_would_run_the_args_is_refused(template):
    with pytest.raises(InvalidJob, match="in single quotes"):
        build(entrypoint="echo", args=["$(date)"], launcher=SlurmTemplate(template_inline=template))


def test_a_utf16_template_is_refused_with_its_remedy(tmp_path):
    (tmp_path / "run.sh").write_text("{{ command }}\n", encoding="utf-16")
    with pytest.raises(InvalidJob, match="save it as UTF-8"):
        build(folder=tmp_path, entrypoint="true", launcher=SlurmTemplate(template_path="run.sh"))
