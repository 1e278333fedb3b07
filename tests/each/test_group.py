"""The decisions of a sweep, over any order of exits, interruptions and lost hosts."""

import os

from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_torchx.runtime.each import report
from airflow_torchx.runtime.each.files import Journal, entries
from airflow_torchx.runtime.each.group import ItemGroup
from airflow_torchx.runtime.record import failure

ROLE = {"name": "worker", "seats": 3, "replicas": 3, "quorum": 2, "max_restarts": 1, "helper": False}
EVENTS = st.sampled_from(["succeeds", "succeeds", "fails", "bad host", "lost", "interrupt", "halt"])


def ended(exit_code=0, kind="application", signalled=False):
    error = failure(kind, "it broke", exit_code=exit_code) if exit_code else None
    return {"exit_code": exit_code, "error": error, "result": None, "notes": [], "signalled": signalled}


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.integers(1, 8), st.lists(st.tuples(EVENTS, st.integers(0, 2)), max_size=30))
def test_every_item_succeeds_exactly_once_and_no_job_succeeds_before_that(count, events):
    journal, succeeded = {}, []
    while True:
        group, running = ItemGroup(ROLE, 1, lambda _: {}, list(map(str, range(count))), 0), {}
        group.resume(journal.values())
        for slot in range(3):
            group.joined(slot, f"n{slot // 2}", "", 0)
        while not group.ended:
            for order in (order for order in group.orders if order.topic == "start"):
                index = order.fields["item"]["index"]
                assert order.slot not in running
                assert index not in [*succeeded, *running.values()]
                running[order.slot] = index
            group.orders.clear()
            assert group.progress()["running"] == len(running) > 0
            event, choice = events.pop() if events else ("succeeds", 0)
            slot = sorted(running)[choice % len(running)]
            if event in ("interrupt", "halt"):
                getattr(group, event)(failure("preempted", "from outside"))
            elif event == "lost":
                running.pop(choice, None)
                group.slot_lost(choice)
            elif event == "succeeds":
                index, signalled = running.pop(slot), group.winding_down and bool(choice)
                succeeded += [] if signalled else [index]
                group.exited(slot, ended(signalled=signalled), 0)
            else:
                del running[slot]
                group.exited(slot, ended(1, "node_failure" if event == "bad host" else "application"), 0)
        journal.update({entry["index"]: entry for entry in group.entries})
        assert not running
        assert [item["index"] for item in group.unfinished()] == sorted(set(range(count)) - set(succeeded))
        assert (group.error is None) == (len(succeeded) == count)
        if not group.error:
            return


def test_a_line_that_a_kill_cut_short_does_not_spoil_the_next(tmp_path):
    path = tmp_path / "items.jsonl"
    path.write_text('{"index":0}\n{"index":1,"sta')
    journal = Journal(str(path))
    journal.add({"index": 2})
    journal.flush()
    assert list(entries(path.read_bytes().splitlines())) == [{"index": 0}, {"index": 2}]


def test_the_list_of_unfinished_items_fits_xcom_and_keeps_the_failures():
    items = [{"index": n, "state": "PENDING", "exit_code": None, "message": None} for n in range(100_000)]
    items[-1]["state"] = "FAILED"
    kept = report.unfinished(items)
    assert 10_000 < len(kept) < 20_000
    assert (kept[0], kept[-1]) == (items[0], items[-1])


def test_a_journal_is_synced_only_when_it_has_grown(tmp_path, monkeypatch):
    sizes, journal = [], Journal(str(tmp_path / "items.jsonl"))
    monkeypatch.setattr(os, "fsync", lambda descriptor: sizes.append(os.fstat(descriptor).st_size))
    journal.sync()
    journal.add({"index": 0})
    journal.flush()
    journal.sync()
    journal.sync()
    assert sizes == [len('{"index":0}\n')]
