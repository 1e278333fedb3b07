"""The leader's work grows no faster than the job."""

from benchmarks import leader


def test_a_wave_of_exits_costs_the_same_for_each_replica_at_any_size():
    assert [row for row in leader.measure() if not row.met] == []
