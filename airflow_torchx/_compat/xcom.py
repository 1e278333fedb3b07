"""Reads and writes XComs without a custom XCom backend, in which each write would leave an object behind."""

from typing import Any

from airflow.sdk.execution_time import task_runner
from airflow.sdk.execution_time.comms import DeleteXCom, GetXCom, SetXCom


def pull(ti: Any, key: str) -> Any:
    return getattr(task_runner.SUPERVISOR_COMMS.send(GetXCom(**_address(ti, key))), "value", None)


def push(ti: Any, key: str, value: Any) -> None:
    task_runner.SUPERVISOR_COMMS.send(SetXCom(**_address(ti, key), value=value))


def delete(ti: Any, key: str) -> None:
    task_runner.SUPERVISOR_COMMS.send(DeleteXCom(**_address(ti, key)))


async def apull(ti: Any, key: str) -> Any:
    return getattr(await task_runner.SUPERVISOR_COMMS.asend(GetXCom(**_address(ti, key))), "value", None)


async def apush(ti: Any, key: str, value: Any) -> None:
    await task_runner.SUPERVISOR_COMMS.asend(SetXCom(**_address(ti, key), value=value))


def _address(ti: Any, key: str) -> dict[str, Any]:
    return {"key": key, "dag_id": ti.dag_id, "run_id": ti.run_id, "task_id": ti.task_id, "map_index": ti.map_index}
