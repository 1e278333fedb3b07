"""Registers the pages with Airflow. Every Airflow process loads this module, so it imports nothing heavy."""

from __future__ import annotations

from asyncio import to_thread
from importlib import import_module
from typing import TYPE_CHECKING
from urllib.parse import quote

from airflow.plugins_manager import AirflowPlugin

from airflow_torchx.links.job import TAB
from airflow_torchx.ui.connection_form import MissingPortMiddleware

if TYPE_CHECKING:
    from starlette.types import Receive, Scope, Send

_ICON = (
    '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 24 24" fill="none" stroke="{colour}" stroke-width="2" '
    'stroke-linejoin="round"><path d="M12 2c1 4 7 7 7 13a7 7 0 0 1-14 0c0-2 1-4 2-5 1 2 2 3 3 3 0-4 0-8 2-11z"/></svg>'
)


class _LazyApp:
    """An ASGI app that imports the real one at its first request."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # In a thread, because this loop also answers the heartbeats of running tasks.
        module = await to_thread(import_module, "airflow_torchx.ui.app")
        await module.app(scope, receive, send)


def _icon(colour: str) -> str:
    return f"data:image/svg+xml,{quote(_ICON.format(colour=colour))}"


_ICONS = {"icon": _icon("#52525b"), "icon_dark_mode": _icon("#a1a1aa")}


class TorchXPlugin(AirflowPlugin):
    name = "torchx"
    fastapi_apps = [{"name": "TorchX", "app": _LazyApp(), "url_prefix": "/torchx"}]  # noqa: RUF012
    fastapi_root_middlewares = [{"name": "TorchX", "middleware": MissingPortMiddleware}]  # noqa: RUF012
    # The addresses are relative, so that they follow a path in `[api] base_url`.
    external_views = [  # noqa: RUF012
        {
            "name": "TorchX",
            "destination": "task_instance",
            "url_route": TAB,
            "href": "torchx/?dag_id={DAG_ID}&run_id={RUN_ID}&task_id={TASK_ID}&map_index={MAP_INDEX}",
            **_ICONS,
        },
        {
            "name": "TorchX report",
            "destination": "nav",
            "category": "browse",
            "url_route": "torchx-report",
            "href": "torchx/report",
            **_ICONS,
        },
    ]
