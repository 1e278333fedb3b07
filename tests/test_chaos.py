"""The chaos benchmark at its smallest."""

import pytest

from benchmarks.chaos import HARMS, Trial, make_plan, stack_for


@pytest.mark.services
@pytest.mark.slurm
@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_no_job_is_run_twice_left_behind_or_misreported_while_things_break():
    plan = make_plan(tasks=8, seed=1)
    with stack_for(plan) as stack:
        trial = Trial(stack, plan, "ours")
        harms = trial.run()
        victims = sorted({name for names in harms.values() for name in names})
        assert harms == {harm: [] for harm in HARMS}, "\n\n".join(map(trial.story, victims))
    assert trial.struck["workers killed"] > 0
    assert trial.struck["triggerers killed"] > 0
    assert trial.struck["sbatch faults"] > 0
    assert trial.struck["fail-overs"] > 0
    assert [trial.struck[fault] for fault in ("controller outages", "full disks", "links cut")] == [1, 1, 1]
