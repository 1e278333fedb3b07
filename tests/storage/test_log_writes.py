"""What printing costs the shared file system, as strace counts it."""

import pytest

from benchmarks.log_writes import chatter

pytestmark = pytest.mark.mounts


def test_printing_opens_each_log_once_and_writes_many_lines_at_a_time():
    cost = chatter(4)
    assert cost.opens == 3
    assert 3 <= cost.writes <= 30 < cost.lines
