"""The driver of a Ray job. It reserves the slots, runs the leader, and publishes the job's state and logs."""

from __future__ import annotations

import json
import os
import signal
import socket
import sys
import time
from typing import Any, cast

import ray
from ray.exceptions import OutOfMemoryError, RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from airflow_torchx.runtime import atomic_files, record
from airflow_torchx.runtime.allocation import Allocation
from airflow_torchx.runtime.leader import lead
from airflow_torchx.runtime.ray import driver_config
from airflow_torchx.runtime.ray.driver_config import DriverConfig, Reservation, logs_folder, open_folder
from airflow_torchx.runtime.ray.job_files import JobFiles
from airflow_torchx.runtime.ray.memory import LARGEST_PROCESS, NODE_IS_FULL, memory_canary
from airflow_torchx.runtime.ray.placement import PlacementError, reserve
from airflow_torchx.runtime.ray.slot_actor import Slot
from airflow_torchx.runtime.record import JobFolder, Record, failure
from airflow_torchx.runtime.replica_group import ReplicaGroup
from airflow_torchx.runtime.slots import Order
from airflow_torchx.runtime.text import Redactor, last_line
from airflow_torchx.runtime.usage.meter import Allocated

#: Seconds between two checks for nodes that Ray drains, and for nodes that died as the job started.
_DRAIN_CHECK_INTERVAL, _HOST_CHECK_INTERVAL = 5, 2
#: Seconds until a canary task replaces an actor that Ray's memory monitor killed, so that its next kill is seen too.
_CANARY_DELAY = 10
_HOST_LOST = "the host went down as the job started"
_FULL_AT_START = "a node was out of memory before the job had started its replicas"


class PlacementGroupAllocation(Allocation):
    enforces_limits = False

    def __init__(self, config_uri: str, config: DriverConfig) -> None:
        super().__init__(JobFolder(config["job_dir"]), config["plan"], config["plan"]["app_id"])
        self._config_uri = config_uri
        self._reservation = cast(Reservation, self.plan["scheduler"])
        self._notes: list[str] = []
        #: The id of each slot's node.
        self._nodes: dict[int, str] = {}
        self._running: dict[Any, int] = {}
        #: The canary tasks of the slots whose actor was killed, and when each such slot gets its next one.
        self._canaries: dict[Any, int] = {}
        self._canary_due: dict[int, float] = {}
        self._full_hosts: set[str] = set()
        self._startup_error: str | None = None
        self._next_drain_check = 0.0
        self._waiting_since = time.monotonic()

    def reserve_slots(self, files: JobFiles) -> None:
        """Wait until every slot is reserved and ready. The time limit starts afterwards."""
        self._group, avoided = reserve(self._reservation, self.scheduler_id, lambda why: setattr(files, "waiting", why))
        self._notes += [f"Keeping off {host}, which failed earlier" for host in avoided]
        self._nodes = ray.util.placement_group_table(self._group)["bundles_to_node_id"]
        files.waiting = "installing the requirements" if self.plan["requirements"] else "the replicas are starting"
        actor = ray.remote(Slot)
        self._actors = [
            actor.options(
                num_cpus=bundle.get("CPU", 0),
                num_gpus=bundle.get("GPU", 0),
                resources={name: amount for name, amount in bundle.items() if name not in ("CPU", "GPU", "memory")},
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, slot),
            ).remote()
            for slot, bundle in enumerate(self._reservation["bundles"])
        ]
        preparing = [actor.prepare.remote(self._config_uri, slot) for slot, actor in enumerate(self._actors)]
        while ray.wait(preparing, num_returns=len(preparing), timeout=_HOST_CHECK_INTERVAL)[1]:
            if self.lost_host():  # An actor that has not started yet would wait without end for another node.
                raise PlacementError("a host went down")
        self._hosts = ray.get(preparing)
        self._check_checkpoint_dir()

    def allocated(self) -> Allocated:
        """Ray starts a driver at once, so a job's time in the queue is the driver's wait for its slots."""
        return super().allocated()._replace(queued_seconds=round(time.monotonic() - self._waiting_since, 2))

    def lost_host(self) -> str | None:
        """Return one of the job's hosts that has gone down."""
        ours = self._nodes.values()
        return next((n["NodeManagerHostname"] for n in ray.nodes() if n["NodeID"] in ours and not n["Alive"]), None)

    def node_timeout(self) -> float:
        """Return how long Ray's health checks can take to call a node dead: 65 s by default."""
        config = ray._config
        each = config.health_check_period_ms() + config.health_check_timeout_ms()
        return float(config.health_check_failure_threshold() * each / 1000)

    def addresses(self) -> list[str]:
        here = ray.get_runtime_context().get_node_id()
        return [node["NodeManagerAddress"] for node in ray.nodes() if node["NodeID"] == here]

    def start_supervisors(self, port: int) -> None:
        # Ray stops a job with SIGTERM to its driver. The leader then finds the key withdrawn.
        signal.signal(signal.SIGTERM, lambda *_: atomic_files.write(self.folder.withdrawn, record.CANCELLED.encode()))
        job_config = json.loads(os.environ["RAY_JOB_CONFIG_JSON_ENV_VAR"])
        job_config["runtime_env"] = {"py_modules": job_config["runtime_env"]["py_modules"]}
        leader = ",".join(self.addresses())
        self._running = {actor.supervise.remote(leader, port, job_config): n for n, actor in enumerate(self._actors)}

    def start_failure(self) -> str | None:
        return self._startup_error

    def has_live_supervisors(self) -> bool:
        return len(_ended(self._running)) < len(self._running)

    def update_group(self, group: ReplicaGroup) -> None:
        for ended in _ended(self._running):
            self._on_slot_ended(group, self._running.pop(ended), ended)
        self._check_canaries(group)
        group.notes += self._notes
        self._notes.clear()
        if time.monotonic() >= self._next_drain_check and not group.winding_down:
            self._next_drain_check = time.monotonic() + _DRAIN_CHECK_INTERVAL
            draining = _draining_nodes()
            slots = (replica.slot for replica in group.replicas if replica.state == "RUNNING")
            if host := next((slot.host for slot in slots if self._nodes[slot.number] in draining), None):
                error = failure("preempted", "Ray is draining the node, which is about to be taken away", host=host)
                group.interrupt(error, "stop", grace=self.plan["grace"])

    def _on_slot_ended(self, group: ReplicaGroup, slot: int, ended: Any) -> None:
        host = self._hosts[slot]
        try:
            output = last_line(ray.get(ended)).strip() or "the supervisor left"
            self._startup_error = self._startup_error or f"on {host}: {output}"
        except OutOfMemoryError as error:
            self._on_node_full(group, slot, error)
        except RayError:
            if not group.started:
                group.halt(failure("node_failure", _HOST_LOST, host=host))

    def _on_node_full(self, group: ReplicaGroup, slot: int, error: OutOfMemoryError) -> None:
        """Have the slot's supervisor kill its replica if that is the one to blame; see ``memory.py``."""
        host = self._hosts[slot]
        if not group.slots[slot].host:
            group.halt(failure("node_failure", _FULL_AT_START, host=host))
            return
        if largest := LARGEST_PROCESS.search(str(error)):
            group.orders.append(Order(slot, NODE_IS_FULL, {"pid": int(largest[1]), "gb": float(largest[2])}))
        if host not in self._full_hosts:
            self._full_hosts.add(host)
            self._notes.append(f"{host} ran out of memory. Only the replica with its largest process is ended")
        self._canary_due[slot] = time.monotonic() + _CANARY_DELAY

    def _check_canaries(self, group: ReplicaGroup) -> None:
        for ended in _ended(self._canaries):
            slot = self._canaries.pop(ended)
            try:
                ray.get(ended)
            except OutOfMemoryError as error:
                self._on_node_full(group, slot, error)
            except RayError:
                pass  # The leader notices a dead host by itself.
        for slot in [slot for slot, due in self._canary_due.items() if time.monotonic() >= due]:
            del self._canary_due[slot]
            strategy = PlacementGroupSchedulingStrategy(self._group, slot)
            task = ray.remote(memory_canary).options(num_cpus=0, max_retries=0, scheduling_strategy=strategy)
            self._canaries[task.remote()] = slot

    def _check_checkpoint_dir(self) -> None:
        """Add a note to the job's events unless all slots and the driver see the same checkpoint folder."""
        name, first, folder = f".torchx-{os.urandom(8).hex()}", self._actors[0], self.plan["checkpoint_dir"]
        try:
            ray.get(first.touch.remote(name))
        except OSError:
            return  # The supervisor reports it.
        seen = list(zip(self._hosts, ray.get([actor.sees.remote(name) for actor in self._actors])))
        seen.append((socket.gethostname(), os.path.exists(os.path.join(folder, name))))
        ray.get(first.remove.remote(name))
        if unshared := sorted({host for host, sees in seen if not sees}):
            self._notes.append(
                f"{folder} on {self._hosts[0]} is not shared with {', '.join(unshared)}: what is saved there stays on"
                ' its node. To resume or pass files on, put checkpoint_dir or cfg["job_root"] on shared storage'
            )


def run_job(config_uri: str, config: DriverConfig, files: JobFiles) -> int:
    allocation = PlacementGroupAllocation(config_uri, config)
    try:
        folder = open_folder(config)
        if atomic_files.read(folder.claim):  # The head was restarted, and has forgotten that this key had its job.
            return 1
        atomic_files.write(folder.request, config["request"].encode(errors="replace"))
        allocation.reserve_slots(files)
    except (PlacementError, OSError, RayError) as problem:
        message = Redactor(config["plan"]["secrets"]).text(str(problem))
        if host := allocation.lost_host():
            error = failure("node_failure", _HOST_LOST, host=host)
        elif isinstance(problem, PlacementError):
            error = failure("node_failure", message)
        elif isinstance(problem, OutOfMemoryError):
            error = failure("node_failure", _FULL_AT_START)
        else:
            detail = message if "\n" in message else None
            error = failure("application", f"the job could not start: {last_line(message).strip()}", traceback=detail)
        files.startup_failure = Record(
            version=record.VERSION,
            scheduler_id=allocation.scheduler_id,
            host=socket.gethostname(),
            ended=True,
            error=error,
            has_result=False,
            result=None,
            replicas=config["manifest"]["replicas"],
            restarts=0,
            events=[],
            usage=[],
            made_progress=None,
            failed_hosts={},
        )
        return 1
    return lead(allocation)


def _ended(calls: dict[Any, int]) -> list[Any]:
    return list(ray.wait(list(calls), num_returns=len(calls), timeout=0)[0]) if calls else []


def _draining_nodes() -> set[str]:
    try:
        return set(ray._private.state.state.get_draining_nodes())
    except Exception:  # Ray has no public call for this. Without it, a preemption shows as a node failure.
        return set()


def main(config_uri: str) -> int:
    ray.init(log_to_driver=False, logging_level="ERROR")
    try:
        config = driver_config.fetch_config(config_uri)
        files = JobFiles(logs_folder(), JobFolder(config["job_dir"]), config["manifest"])
        files.put("request.txt", config["request"].encode(errors="replace"))
        with files.publishing():
            code = run_job(config_uri, config, files)
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            return code
    finally:
        driver_config.delete_package(config_uri)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
