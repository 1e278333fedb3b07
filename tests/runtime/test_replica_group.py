"""The replica group's decisions, with no process involved."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_torchx.runtime.record import failure
from airflow_torchx.runtime.replica_group import ReplicaGroup

BUG, ECHO = "ValueError: bad batch", "RuntimeError: Connection closed by peer"
RESULT = {"value": 1, "problem": None, "notices": []}


def role(name="worker", slots=2, replicas=None, quorum=None, policy="APPLICATION", max_restarts=0, helper=False):
    replicas = replicas or slots
    sizes = {"seats": slots, "replicas": replicas, "quorum": quorum or replicas}
    return {"name": name, "policy": policy, "max_restarts": max_restarts, "helper": helper, **sizes}


def started(*roles):
    group = ReplicaGroup(list(roles), grace=5)
    for slot in group.slots:
        group.joined(slot.number, f"n{slot.number}", f"a{slot.number}", 100 + slot.number)
    return group


def orders(group):
    taken, group.orders = group.orders, []
    return [(order.topic, order.slot) for order in taken]


def exits(group, slot, code=0, message=None, result=None):
    error = failure("application", message, exit_code=code) if message else None
    group.exited(slot, {"exit_code": code, "error": error, "result": result}, port=200 + slot)


def blamed(group):
    assert group.ended
    return group.error["kind"], group.error["replica"], group.error["host"]


def test_nothing_starts_before_every_slot_has_joined():
    group = ReplicaGroup([role()], grace=5)
    group.joined(1, "n1", "a1", 101)
    assert orders(group) == []
    group.joined(0, "n0", "a0", 100)
    same = {"rank0_host": "a0", "rank0_port": 100, "restarts": 0, "role_hosts": {"TORCHX_HOSTS_WORKER": "a0,a1"}}
    assert [order.fields for order in group.orders] == [{"replica": n, **same} for n in range(2)]


def test_a_failure_stops_the_others_and_is_not_hidden_by_their_exit():
    group = started(role())
    orders(group)
    exits(group, 1, 1, BUG)
    assert (orders(group), group.ended) == ([("stop", 0)], False)
    exits(group, 0, 143)
    assert blamed(group) == ("application", 1, "n1")
    assert [replica.state for replica in group.replicas] == ["CANCELLED", "FAILED"]


def test_an_echo_that_is_heard_first_is_not_the_cause():
    group = started(role())
    exits(group, 0, 1, ECHO)
    exits(group, 1, 143, BUG)
    assert blamed(group) == ("application", 1, "n1")


def test_a_dead_host_is_the_cause_of_its_peers_errors():
    group = started(role())
    exits(group, 0, 1, ECHO)
    group.slot_lost(1)
    assert blamed(group) == ("node_failure", 1, "n1")


@pytest.mark.parametrize(("policy", "restarted"), [("APPLICATION", [0, 1, 2]), ("ROLE", [0, 1]), ("REPLICA", [1])])
def test_the_policy_says_who_restarts(policy, restarted):
    group = started(role(policy=policy, max_restarts=1), role("reader", slots=1))
    orders(group)
    exits(group, 1, 1, BUG)
    for topic, slot in list(orders(group) if policy != "REPLICA" else []):
        assert topic == "stop"
        exits(group, slot, 143)
    assert orders(group) == [("start", slot) for slot in restarted]
    exits(group, 1, 1, BUG)
    assert orders(group) == [("stop", 0), ("stop", 2)]


def test_a_spare_takes_over_from_a_dead_host_and_the_echo_costs_nothing():
    group = started(role(slots=3, replicas=2, policy="HOT_SPARE", max_restarts=1))
    assert orders(group) == [("start", 0), ("start", 1)]
    group.slot_lost(1)
    assert [(order.slot, order.fields["replica"]) for order in group.orders] == [(2, 1)]
    orders(group)
    exits(group, 0, 1, ECHO)
    exits(group, 2, 143)
    assert orders(group) == [("stop", 2), ("start", 0), ("start", 2)]
    exits(group, 0)
    exits(group, 2)
    assert (group.ended, group.error) == (True, None)


def test_a_dead_host_without_a_spare_ends_the_job_whatever_the_budget():
    group = started(role(policy="REPLICA", max_restarts=5))
    group.slot_lost(0)
    exits(group, 1, 143)
    assert blamed(group) == ("node_failure", 0, "n0")


def test_a_quorum_outlives_a_host_but_not_a_bug():
    group = started(role(slots=3, quorum=1))
    group.slot_lost(2)
    assert ("stop", 0) not in orders(group)
    exits(group, 1, 1, BUG)
    exits(group, 0, 143)
    assert blamed(group) == ("application", 1, "n1")


@pytest.mark.parametrize(("code", "result"), [(0, None), (1, RESULT), (0, RESULT)])
def test_after_an_interruption_not_even_exit_0_with_a_result_is_success(code, result):
    group = started(role(slots=1, max_restarts=3))
    group.interrupt(failure("time_limit", "near"), "save", signal="SIGUSR1")
    exits(group, 0, code, BUG if code else None, result)
    assert blamed(group) == ("time_limit", None, None)


def test_a_slot_that_a_replica_left_is_a_spare_again_unless_it_is_lost():
    group = started(role(slots=3, replicas=1, policy="HOT_SPARE", max_restarts=5))
    group.slot_lost(2)
    exits(group, 0, 1, BUG)
    exits(group, 1, 1, BUG)
    assert orders(group) == [("start", 0), ("start", 1), ("start", 0)]


def test_a_bug_stays_the_cause_when_the_job_is_interrupted_while_stopping():
    group = started(role())
    exits(group, 0, 1, BUG)
    group.interrupt(failure("preempted", "gone"), "stop", grace=None)
    exits(group, 1, 143)
    assert blamed(group) == ("application", 0, "n0")


@given(
    st.sampled_from(["APPLICATION", "REPLICA", "ROLE", "HOT_SPARE"]),
    st.integers(0, 3),
    st.lists(st.tuples(st.integers(0, 3), st.sampled_from(["done", BUG, ECHO, "vanish", "interrupt", "halt"]))),
)
def test_any_history_ends_with_no_replica_run_twice_at_once_and_no_false_success(policy, budget, history):
    group = started(role(slots=4, replicas=3 if policy == "HOT_SPARE" else 4, policy=policy, max_restarts=budget))
    running, last_run = {}, {}
    for slot, event in [*history, *[(slot, "done") for slot in range(4)] * 3]:
        for order in group.orders:
            if order.topic == "start":
                assert order.slot not in running
                assert order.fields["replica"] not in running.values()
                assert not group.slots[order.slot].gone
                running[order.slot] = order.fields["replica"]
        group.orders.clear()
        if event == "interrupt":
            group.interrupt(failure("preempted", ""), "stop", grace=None)
        elif event == "halt":
            group.halt(failure("cancelled", ""))
        elif event == "vanish":
            last_run[running.pop(slot, None)] = event
            group.slot_lost(slot)
        elif slot in running:
            last_run[running.pop(slot)] = event
            exits(group, slot, *(() if event == "done" else (1, event)))
    assert group.ended
    assert not running
    assert group.restarts <= 2 * budget
    assert group.error or all(last_run[replica.number] == "done" for replica in group.replicas)


@pytest.mark.parametrize(("message", "max_restarts"), [(BUG, 1), (ECHO, 0), (ECHO, 1)])
def test_an_interruption_forestalls_a_restart_and_explains_an_echo(message, max_restarts):
    group = started(role(max_restarts=max_restarts))
    exits(group, 0, 1, message)
    group.interrupt(failure("preempted", "gone"), "stop", grace=None)
    exits(group, 1, 143)
    assert (blamed(group), group.restarts) == (("preempted", None, None), 0)


def test_a_role_that_saved_while_another_was_restarting_has_not_finished():
    group = started(role("reader", policy="ROLE", max_restarts=1), role(slots=1))
    exits(group, 0, 1, BUG)
    group.interrupt(failure("time_limit", "near"), "save", signal="SIGUSR1")
    exits(group, 2)
    exits(group, 1, 143)
    assert blamed(group) == ("time_limit", None, None)
