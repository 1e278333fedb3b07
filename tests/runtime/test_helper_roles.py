"""What the replica group does with a role that serves the others."""

from airflow_torchx.runtime.record import failure
from airflow_torchx.runtime.role_hosts import MAX_REPLICAS, host_variables
from tests.runtime.test_replica_group import BUG, RESULT, blamed, exits, orders, role, started


def served(**workers):
    group = started(role("server", slots=1, helper=True), role(**workers))
    orders(group)
    return group


def test_a_helper_is_stopped_only_when_all_others_have_ended():
    group = served()
    exits(group, 1, result=RESULT)
    assert orders(group) == []
    exits(group, 2)
    assert (orders(group), group.ended) == ([("stop", 0)], False)
    exits(group, 0, 143, result={**RESULT, "value": "the server's"})
    assert (group.ended, group.error, group.result) == (True, None, RESULT)


def test_nothing_that_happens_while_helpers_stop_changes_the_outcome():
    group = served(slots=1)
    exits(group, 1)
    group.interrupt(failure("time_limit", "too late"))
    exits(group, 0, 1, BUG)
    assert (group.ended, group.error) == (True, None)


def test_a_helper_that_fails_earlier_fails_the_job():
    group = served(slots=1)
    exits(group, 0, 1, BUG)
    exits(group, 1, 143)
    assert blamed(group) == ("application", 0, "n0")


def test_a_restart_starts_the_helpers_too():
    group = served(slots=1, max_restarts=1)
    exits(group, 1, 1, BUG)
    exits(group, 0, 143)
    assert orders(group) == [("stop", 0), ("start", 0), ("start", 1)]


def test_helpers_serve_on_while_the_others_save_at_the_time_limit():
    group = served(slots=1)
    group.broadcast("save", helpers=False)
    group.interrupt(failure("time_limit", "near"))
    assert orders(group) == [("save", 1)]
    exits(group, 1)
    exits(group, 0, 143)
    assert group.error["kind"] == "time_limit"


def test_a_role_gets_no_variable_that_is_ambiguous_or_too_long():
    replicas = [("rollout-server", "a"), ("rollout-server", "b"), ("p s", "c"), ("p_s", "d")]
    replicas += [("actor", "e")] * (MAX_REPLICAS + 1)
    assert host_variables(replicas) == {"TORCHX_HOSTS_ROLLOUT_SERVER": "a,b"}


def test_a_replica_that_moves_to_a_spare_is_found_there():
    group = started(role(slots=3, replicas=2, max_restarts=1))
    exits(group, 1, 1, BUG)
    exits(group, 0, 143)
    assert group.orders[-1].fields["role_hosts"] == {"TORCHX_HOSTS_WORKER": "a0,a2"}
