"""Every parse of a DAG file imports the operator."""

from benchmarks.importing import probe


def test_the_operator_loads_no_torch_ray_or_ssh_library():
    assert probe()[2] == []
