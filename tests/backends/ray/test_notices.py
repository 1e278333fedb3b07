"""What is added to a job's events when a node takes output with it."""

from airflow_torchx.backends.ray.store import _with_notice
from airflow_torchx.runtime.record import failure


def test_a_reader_that_counts_events_sees_each_once_though_the_leader_adds_one_after_a_node_failure():
    error, seen = failure("node_failure", "it went down", host="n2"), []
    for texts, ended in ((["first"], False), (["first", "last"], True)):
        record = {"error": error, "ended": ended, "events": [{"time": 0, "text": text} for text in texts]}
        seen += [event["text"] for event in _with_notice(record, gone=False)["events"][len(seen) :]]
    assert seen == ["first", "last", "Any output that n2 had not sent yet is missing"]
