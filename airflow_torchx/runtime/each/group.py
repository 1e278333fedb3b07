"""Decides which item each replica runs next, and how a sweep ends. Like ``ReplicaGroup``, it does no I/O."""

from __future__ import annotations

import time
from collections import Counter, deque
from collections.abc import Iterable
from hashlib import sha256
from typing import TYPE_CHECKING, NamedTuple, cast

from airflow_torchx.runtime.each import report
from airflow_torchx.runtime.each.files import Entry
from airflow_torchx.runtime.plan import RolePlan
from airflow_torchx.runtime.record import Failure, Progress, UnfinishedItem, failure
from airflow_torchx.runtime.replica_group import ReplicaGroup
from airflow_torchx.runtime.role_hosts import host_variables
from airflow_torchx.runtime.slots import SUPERVISOR_GONE, Order, Replica

if TYPE_CHECKING:
    from airflow_torchx.runtime.each.item import ItemExit
    from airflow_torchx.runtime.replica.run import Exit
    from airflow_torchx.runtime.slots import NodeChecks

#: How many failures, and how many remarks on single items, are told in the task log.
_MAX_NOTES = 100


class _Running(NamedTuple):
    number: int
    started: float
    began: float


def digest(item: str) -> str:
    return sha256(item.encode()).hexdigest()[:12]


class ItemGroup(ReplicaGroup):
    """The replicas of one role, each of which takes the next item when it is free.

    :param items: Each item as JSON.
    """

    def __init__(self, role: RolePlan, grace: float, checks: NodeChecks, items: list[str], allow_failures: int) -> None:
        super().__init__([role], grace, checks)
        self._role, self._items, self._allow_failures = role, items, allow_failures
        #: The changes of items' states that are yet to be stored. The caller empties it.
        self.entries: list[Entry] = []
        self._states = ["PENDING"] * len(items)
        self._counts = Counter(self._states)
        self._waiting = deque(range(len(items)))
        self._current: dict[Replica, _Running] = {}
        self._item_restarts: Counter[int] = Counter()
        #: The indexes at which an earlier job had another item, until they are handed out.
        self._replaced: set[int] = set()
        #: The exit code and the message of each item that ran, and has not succeeded.
        self._problems: dict[int, tuple[int | None, str]] = {}
        self._first_failure: tuple[int, Replica, Failure] | None = None
        self._timed_runs, self._timed_seconds = 0, 0.0
        self._remarks: set[str] = set()

    def resume(self, earlier: Iterable[Entry]) -> list[int]:
        """Take over from the task's earlier runs, given each index's last entry. Return the indexes that are done."""
        succeeded, failed = [], set()
        for entry in earlier:
            index = entry["index"]
            if index >= len(self._items):
                continue
            if entry["digest"] != digest(self._items[index]):
                self._replaced.add(index)
            elif entry["state"] == "SUCCEEDED":
                succeeded.append(index)
                self._set_item_state(index, "SUCCEEDED")
            elif entry["state"] == "FAILED":
                failed.add(index)
        # Those that failed go last, or they could use up one time limit after another.
        left = (index for index in self._waiting if self._states[index] == "PENDING")
        self._waiting = deque(sorted(left, key=failed.__contains__))
        if succeeded:
            self.notes.append(f"{len(succeeded):,} of {len(self._items):,} items have succeeded, and do not run again")
        if self._replaced:
            self.notes.append(f"{len(self._replaced):,} items differ from those that ran before, and start afresh")
        return succeeded

    def progress(self) -> Progress:
        if self.ended or self.winding_down or not (self._timed_runs and self._current):
            return report.count(self._counts)
        mean, now = self._timed_seconds / self._timed_runs, time.monotonic()
        rests = [max(mean - (now - running.began), 0) for running in self._current.values()]
        shared = (sum(rests) + mean * len(self._waiting)) / len(rests)
        return report.count(self._counts, round(max(shared, *rests, min(rests) + mean * bool(self._waiting)), 1))

    def unfinished(self) -> list[UnfinishedItem]:
        items = []
        for index, state in enumerate(self._states):
            if state != "SUCCEEDED":
                exit_code, message = self._problems.get(index, (None, None))
                items.append(UnfinishedItem(index=index, state=state, exit_code=exit_code, message=message))
        return items

    def exited(self, number: int, ended: Exit, port: int) -> None:
        slot = self.slots[number]
        slot.port, replica = port, slot.replica
        if replica and replica in self._current:
            self._item_exited(replica, cast("ItemExit", ended))
            self._start([replica])

    def slot_lost(self, number: int, why: str = SUPERVISOR_GONE) -> None:
        slot = self.slots[number]
        if not self.started or self.checking:
            super().slot_lost(number, why)
        elif slot.replica:
            self._give_up(slot.replica, failure("node_failure", why, host=slot.host))

    def _item_exited(self, replica: Replica, ended: ItemExit) -> None:
        running, exit_code, result = self._current[replica], ended["exit_code"], ended["result"]
        for remark in (*ended["notes"], *(result["notices"] if result else ())):
            if remark not in self._remarks and len(self._remarks) < _MAX_NOTES:
                self._remarks.add(remark)
                self.notes.append(f"Item {running.number}: {remark}")
        error = ended["error"]
        if not error and (exit_code or (result and result["problem"])):
            problem = result["problem"] if result and not exit_code else None
            error = failure("application", problem or "was terminated", exit_code=exit_code)
        # A trainer that is asked to save exits with 0, and may write a result, just as when it has finished.
        if ended["signalled"] and self.winding_down:
            self._finish(replica, "CANCELLED", exit_code, "it was interrupted")
        elif error and error["kind"] == "node_failure":
            self._give_up_host(replica.slot.host, error)
            self._give_up(replica, error)
        elif error:
            self._item_failed(replica, error)
        else:
            self._finish(replica, "SUCCEEDED", 0, result=result["value"] if result else None)

    def _item_failed(self, replica: Replica, error: Failure) -> None:
        index, cause = self._current[replica].number, error["message"].partition("\n")[0][: report.LONGEST_MESSAGE]
        again = self._item_restarts[index] < self._role["max_restarts"]
        self._finish(replica, "PENDING" if again else "FAILED", error["exit_code"], cause)
        if again:
            self._item_restarts[index] += 1
            self.restarts += 1
            self._waiting.appendleft(index)
        elif not self._first_failure or index < self._first_failure[0]:
            self._first_failure = index, replica, replica.blamed_for(report.blame(error, index))
        if self._counts["FAILED"] + self.restarts <= _MAX_NOTES:
            then = ", and restarts" if again else ""
            self.notes.append(f"Item {index} failed on {replica.slot.host}{then}: {cause}")

    def _give_up(self, replica: Replica, error: Failure) -> None:
        """Stop using a replica's host. Its item goes to another replica, if those that are left are a quorum."""
        replica.slot.gone = True
        if replica not in self._current:
            return
        self._waiting.appendleft(self._current[replica].number)
        self._finish(replica, "CANCELLED", error["exit_code"], error["message"][: report.LONGEST_MESSAGE])
        self._set_state(replica, "FAILED")
        if self.winding_down:
            self._advance()
        elif sum(not slot.gone for slot in self.slots) >= self._role["quorum"]:
            self.notes.append(f"Lost {replica.name} with its host {replica.slot.host}; the others take its items")
            self._note_failed_host(replica.slot.host, error)
            self._start([each for each in self.replicas if each not in self._current])
        else:
            self.halt(replica.blamed_for(error))

    def _start(self, replicas: list[Replica]) -> None:
        """Give each of these replicas the next item, or let it rest if there is none."""
        for replica in replicas:
            if replica.state == "FAILED":
                continue
            if self.winding_down or replica.slot.gone:
                self._set_state(replica, "CANCELLED")
            elif self._waiting:
                self._hand_out(self._waiting.popleft(), replica)
            else:
                self._set_state(replica, "SUCCEEDED")
                replica.exit_code = 0
        self._advance()

    def _hand_out(self, index: int, replica: Replica) -> None:
        self._set_state(replica, "RUNNING")
        replica.exit_code = None
        self._current[replica] = _Running(index, round(time.time(), 2), time.monotonic())
        self._note_state(replica, "RUNNING")
        slot = replica.slot
        item = {"index": index, "json": self._items[index], "replaces": index in self._replaced}
        self._replaced.discard(index)
        # An item has no peers, so it is its own rank 0.
        assignment = {"rank0_host": slot.address, "rank0_port": slot.port, "restarts": self._item_restarts[index]}
        hosts = host_variables([(self._role["name"], slot.address)])
        fields = {"replica": replica.number, "item": item, "role_hosts": hosts, **assignment}
        self.orders.append(Order(slot.number, "start", fields))

    def _finish(
        self, replica: Replica, state: str, exit_code: int | None, message: str | None = None, result: object = None
    ) -> None:
        entry = self._note_state(replica, state)
        running = self._current.pop(replica)
        seconds = time.monotonic() - running.began
        entry["seconds"] = round(seconds, 3)
        if exit_code is not None:
            entry["exit_code"] = exit_code
        if result is not None:
            entry["result"] = result
        if message is None:
            self._problems.pop(running.number, None)
        else:
            entry["message"], self._problems[running.number] = message, (exit_code, message)
        if state != "CANCELLED":
            self._timed_runs, self._timed_seconds = self._timed_runs + 1, self._timed_seconds + seconds

    def _note_state(self, replica: Replica, state: str) -> Entry:
        index, started, _ = self._current[replica]
        self._set_item_state(index, state)
        entry = Entry(index=index, state=state, digest=digest(self._items[index]), started=started)
        entry["replica"], entry["host"] = replica.name, replica.slot.host or ""
        self.entries.append(entry)
        return entry

    def _set_item_state(self, index: int, state: str) -> None:
        self._counts[self._states[index]] -= 1
        self._counts[state] += 1
        self._states[index] = state

    def _outcome(self) -> Failure | None:
        failed = self._counts["FAILED"]
        if self._counts["SUCCEEDED"] + failed < len(self._items) or not self.started:
            # The last replicas that could have taken an item may have gone while they had none.
            return super()._outcome() or failure("node_failure", "no host is left to run the remaining items")
        if not self._first_failure or failed <= self._allow_failures:
            return None
        _, replica, error = self._first_failure
        replica.state, replica.exit_code = "FAILED", error["exit_code"]
        return error
