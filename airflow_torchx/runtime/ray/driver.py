"""The driver of a Ray job. It reserves the gang, leads it, and keeps the job's shelf current."""

from __future__ import annotations

import json
import os
import signal
import socket
import sys
import time
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from airflow_torchx.runtime import record
from airflow_torchx.runtime.allocation import Allocation
from airflow_torchx.runtime.leader import lead
from airflow_torchx.runtime.ray.driver_config import (
    DriverConfig,
    discard,
    fetch,
    logs_folder,
    open_folder,
    reservation_of,
)
from airflow_torchx.runtime.ray.job_files import JobFiles
from airflow_torchx.runtime.ray.memory import NODE_IS_FULL, idle, largest_process
from airflow_torchx.runtime.ray.placement import CannotPlace, live_nodes, reserve
from airflow_torchx.runtime.ray.slot_actor import Slot
from airflow_torchx.runtime.record import Failure, JobFolder, Record, failure
from airflow_torchx.runtime.replica_group import Order, ReplicaGroup
from airflow_torchx.runtime.text import Redactor

#: Seconds between two looks for nodes that Ray drains, and for nodes that died as the job started.
_DRAIN_CHECKS, _HOST_CHECKS = 5, 2
#: Seconds after which a seat that Ray's memory monitor killed is replaced, so that we hear of its next kill too.
_MEMORY_PAUSE = 10


class PlacementGroupAllocation(Allocation):
    enforces_limits = False

    def __init__(self, address: str, parcel: DriverConfig) -> None:
        super().__init__(JobFolder(parcel["job_dir"]), parcel["plan"], parcel["plan"]["app_id"])
        self._parcel = address
        self._reservation = reservation_of(self.plan)
        self._notes: list[str] = []
        #: The id of each seat's node.
        self._nodes: dict[int, str] = {}
        self._running: dict[Any, int] = {}
        #: The idle tasks that stand in for killed seats, and when each seat that has none gets one.
        self._stand_ins: dict[Any, int] = {}
        self._stand_in_at: dict[int, float] = {}
        self._full_hosts: set[str] = set()
        self._trouble: str | None = None
        self._next_drain_check = 0.0

    def gather(self, shelf: JobFiles) -> None:
        """Wait until every seat is reserved and ready. The time limit starts afterwards."""
        group, avoided = reserve(self._reservation, self.scheduler_id, lambda why: setattr(shelf, "waiting", why))
        self._group = group
        self._notes += [f"Keeping off {host}, which failed earlier" for host in avoided]
        self._nodes = ray.util.placement_group_table(group)["bundles_to_node_id"]
        requirements = self._reservation["requirements"]
        shelf.waiting = "installing the requirements" if requirements else "the replicas are starting"
        # By default, Ray gives up on an installation after 600 s.
        self._pip = {"pip": requirements, "config": {"setup_timeout_seconds": -1}} if requirements else {}
        actor = ray.remote(Slot)
        self._actors = [
            actor.options(
                num_cpus=bundle.get("CPU", 0),
                num_gpus=bundle.get("GPU", 0),
                resources={name: amount for name, amount in bundle.items() if name not in ("CPU", "GPU", "memory")},
                runtime_env=self._pip,
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, seat),
            ).remote()
            for seat, bundle in enumerate(self._reservation["bundles"])
        ]
        preparing = [actor.prepare.remote(self._parcel, seat) for seat, actor in enumerate(self._actors)]
        while ray.wait(preparing, num_returns=len(preparing), timeout=_HOST_CHECKS)[1]:
            if self.lost_host():  # An actor that has not started yet would wait without end for another node.
                raise CannotPlace("a host went down")
        self._hosts = ray.get(preparing)
        self._check_checkpoint_dir()

    def lost_host(self) -> str | None:
        """Return a host of ours that has gone down."""
        ours = self._nodes.values()
        return next((n["NodeManagerHostname"] for n in ray.nodes() if n["NodeID"] in ours and not n["Alive"]), None)

    def node_timeout(self) -> float:
        """Return how long Ray's health checks can take to call a node dead: 65 s by default."""
        config = ray._config
        each = config.health_check_period_ms() + config.health_check_timeout_ms()
        return float(config.health_check_failure_threshold() * each / 1000)

    def addresses(self) -> list[str]:
        here = ray.get_runtime_context().get_node_id()
        return [node.address for node in live_nodes() if node.id == here]

    def start_supervisors(self, port: int) -> None:
        # Ray stops a job with SIGTERM to its driver. The leader then finds the key withdrawn.
        signal.signal(signal.SIGTERM, lambda *_: record.write(self.folder.withdrawn, record.CANCELLED.encode()))
        config = json.loads(os.environ["RAY_JOB_CONFIG_JSON_ENV_VAR"])
        config["runtime_env"] = {"py_modules": config["runtime_env"]["py_modules"], **self._pip}
        leader = ",".join(self.addresses())
        self._running = {actor.supervise.remote(leader, port, config): seat for seat, actor in enumerate(self._actors)}

    def trouble(self) -> str | None:
        return self._trouble

    def busy(self) -> bool:
        return len(_ended(self._running)) < len(self._running)

    def brief(self, group: ReplicaGroup) -> None:
        for ended in _ended(self._running):
            self._on_seat_ended(group, self._running.pop(ended), ended)
        self._tend_stand_ins(group)
        group.notes += self._notes
        self._notes.clear()
        if time.monotonic() >= self._next_drain_check and not group.winding_down:
            self._next_drain_check = time.monotonic() + _DRAIN_CHECKS
            draining = _draining_nodes()
            seats = (replica.seat for replica in group.replicas if replica.state == "RUNNING")
            host = next((seat.host for seat in seats if self._nodes[seat.number] in draining), None)
            if host:
                error = failure("preempted", "Ray is draining the node, which is about to be taken away", host=host)
                group.interrupt(error, "stop", grace=self.plan["grace"])

    def _on_seat_ended(self, group: ReplicaGroup, seat: int, ended: Any) -> None:
        host = self._hosts[seat]
        try:
            self._trouble = self._trouble or f"on {host}: {_last_line(ray.get(ended)) or 'the supervisor left'}"
        except OutOfMemoryError as error:
            self._on_node_full(group, seat, error)
        except RayError:
            if not group.started:
                group.halt(failure("node_failure", "the host went down as the job started", host=host))

    def _on_node_full(self, group: ReplicaGroup, seat: int, error: OutOfMemoryError) -> None:
        """Have the seat's supervisor kill its replica if that is the one to blame; see ``on_node_memory``."""
        host = self._hosts[seat]
        if not group.seats[seat].host:
            group.halt(_full_at_start(host))
            return
        if largest := largest_process(str(error)):
            group.orders.append(Order(seat, NODE_IS_FULL, {"pid": largest[0], "gb": largest[1]}))
        if host not in self._full_hosts:
            self._full_hosts.add(host)
            self._notes.append(f"{host} ran out of memory. Only the replica with its largest process is ended")
        self._stand_in_at[seat] = time.monotonic() + _MEMORY_PAUSE

    def _tend_stand_ins(self, group: ReplicaGroup) -> None:
        for ended in _ended(self._stand_ins):
            seat = self._stand_ins.pop(ended)
            try:
                ray.get(ended)
            except OutOfMemoryError as error:
                self._on_node_full(group, seat, error)
            except RayError:
                pass  # The leader notices a dead host by itself.
        for seat in [seat for seat, due in self._stand_in_at.items() if time.monotonic() >= due]:
            del self._stand_in_at[seat]
            there = PlacementGroupSchedulingStrategy(self._group, seat)
            task = ray.remote(idle).options(num_cpus=0, max_retries=0, scheduling_strategy=there)
            self._stand_ins[task.remote()] = seat

    def _check_checkpoint_dir(self) -> None:
        """Say so unless the first seat, the others and the driver all see one folder."""
        name, first, folder = f".torchx-{os.urandom(8).hex()}", self._actors[0], self.plan["checkpoint_dir"]
        try:
            ray.get(first.touch.remote(name))
        except OSError:
            return  # The supervisor reports it.
        seen = list(zip(self._hosts, ray.get([actor.sees.remote(name) for actor in self._actors])))
        seen.append((socket.gethostname(), os.path.exists(os.path.join(folder, name))))
        ray.get(first.remove.remote(name))
        blind = sorted({host for host, sees in seen if not sees})
        if blind:
            self._notes.append(
                f"{folder} on {self._hosts[0]} is not shared with {', '.join(blind)}: what is saved there stays on its"
                ' node. To resume or pass files on, put checkpoint_dir or cfg["job_root"] on shared storage'
            )


def drive(address: str, parcel: DriverConfig, shelf: JobFiles) -> int:
    allocation = PlacementGroupAllocation(address, parcel)
    try:
        folder = open_folder(parcel)
        if record.read(folder.claim):  # The head was restarted, and has forgotten that this key had its job.
            return 1
        record.write(folder.request, parcel["request"].encode(errors="replace"))
        allocation.gather(shelf)
    except (CannotPlace, OSError, RayError) as problem:
        said = Redactor(parcel["plan"]["secrets"]).text(str(problem))
        host = allocation.lost_host()
        if host:
            error = failure("node_failure", "the host went down as the job started", host=host)
        elif isinstance(problem, CannotPlace):
            error = failure("node_failure", said)
        elif isinstance(problem, OutOfMemoryError):
            error = _full_at_start(None)
        else:
            detail = said if "\n" in said else None
            error = failure("application", f"the job could not start: {_last_line(said)}", traceback=detail)
        shelf.verdict = Record(
            version=record.VERSION,
            scheduler_id=allocation.scheduler_id,
            host=socket.gethostname(),
            ended=True,
            error=error,
            has_result=False,
            result=None,
            replicas=parcel["manifest"]["replicas"],
            restarts=0,
            events=[],
        )
        return 1
    return lead(allocation)


def _ended(calls: dict[Any, int]) -> list[Any]:
    return list(ray.wait(list(calls), num_returns=len(calls), timeout=0)[0]) if calls else []


def _full_at_start(host: str | None) -> Failure:
    return failure("node_failure", "a node was out of memory before the job had started its replicas", host=host)


def _draining_nodes() -> set[str]:
    try:
        return set(ray._private.state.state.get_draining_nodes())
    except Exception:  # Ray has no public call for this. Without it, a preemption shows as a node failure.
        return set()


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2].strip()


def main(address: str) -> int:
    ray.init(log_to_driver=False, logging_level="ERROR")
    try:
        parcel = fetch(address)
        shelf = JobFiles(logs_folder(), JobFolder(parcel["job_dir"]), parcel["manifest"])
        shelf.put("request.txt", parcel["request"].encode(errors="replace"))
        with shelf.kept_current():
            code = drive(address, parcel, shelf)
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            return code
    finally:
        discard(address)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
