"""The "TorchX job" button among a task instance's extra links."""

from __future__ import annotations

from typing import TYPE_CHECKING
from urllib.parse import quote, urlsplit

from airflow.sdk import BaseOperatorLink, conf

if TYPE_CHECKING:
    from airflow.sdk import BaseOperator
    from airflow.sdk.types import TaskInstanceKey

#: The last part of the tab's address in Airflow's UI.
TAB = "torchx"


class TorchXJobLink(BaseOperatorLink):
    """Opens the task instance's TorchX tab."""

    name = "TorchX job"

    def get_link(self, operator: BaseOperator, *, ti_key: TaskInstanceKey) -> str:
        # A path alone stays right under every name by which people reach the server.
        root = urlsplit(conf.get("api", "base_url", fallback="") or "").path.rstrip("/")
        dag, run, task = (quote(part, safe="") for part in (ti_key.dag_id, ti_key.run_id, ti_key.task_id))
        mapped = f"/mapped/{ti_key.map_index}" if ti_key.map_index is not None and ti_key.map_index >= 0 else ""
        return f"{root}/dags/{dag}/runs/{run}/tasks/{task}{mapped}/plugin/{TAB}"
