"""The routes of the tab and the report, under ``/torchx``. All of them are read-only."""

import re
from collections.abc import AsyncIterator
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from fastapi import Depends, FastAPI, HTTPException, Query, Request
from fastapi.responses import FileResponse, Response, StreamingResponse

from airflow_torchx._compat.auth import get_user
from airflow_torchx.exceptions import InvalidJob, TorchXError
from airflow_torchx.report import as_csv, build_report, parse_since
from airflow_torchx.ui import logs
from airflow_torchx.ui.access import ITEM_PREFIX, AttemptNumber, JobDep, ViewDep, ViewerDep, permitted_dag
from airflow_torchx.ui.items import item_members
from airflow_torchx.ui.logs import Stream
from airflow_torchx.ui.mapped_members import mapped_members
from airflow_torchx.ui.overview import overview
from airflow_torchx.ui.plots import read_plots, replica_plots
from airflow_torchx.ui.sweep import compare
from airflow_torchx.ui.sweep_table import TableQuery

_STATIC = Path(__file__).with_name("static")
_MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css"}
_ASSETS = {path.name: path for path in _STATIC.iterdir() if path.suffix in _MEDIA_TYPES}
_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
# No script in a job's output can run, even if the page's code has a bug. Plotly needs inline styles.
_CSP = "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src data:; base-uri 'none'; frame-ancestors 'self'"
_WINDOWS = {"newest": logs.newest, "after": logs.after, "before": logs.before}
_PAGE = 1 << 20

_Offset = Annotated[int, Query(ge=0, lt=2**53)]
_TableQuery = Annotated[TableQuery, Depends()]
_Since = Annotated[str, Query(max_length=50)]

app = FastAPI(openapi_url=None, dependencies=[Depends(get_user)])


@app.exception_handler(TorchXError)
def _unreachable(request: Request, error: TorchXError) -> Response:
    return _json({"detail": f"The job cannot be read: {error}"}, 503)


async def _log(job: JobDep, replica: str, stream: Literal["combined", "stdout", "stderr"] = "combined") -> Stream:
    return await job.stream(replica, stream)


_LogDep = Annotated[Stream, Depends(_log)]


@app.get("/", dependencies=[Depends(permitted_dag)])
def page() -> Response:
    return _page("index.html")


@app.get("/static/{name}")
def asset(name: str) -> Response:
    if name not in _ASSETS:
        raise HTTPException(404)
    return FileResponse(_ASSETS[name], media_type=_MEDIA_TYPES[_ASSETS[name].suffix], headers=_HEADERS)


@app.get("/plotly.js")
def plotting_library() -> Response:
    """Serve plotly.js from the plotly package, without importing the package."""
    package = find_spec("plotly")
    if not (package and package.origin):
        raise HTTPException(404, "The plotly package is not installed.")
    path = Path(package.origin).with_name("package_data") / "plotly.min.js"
    return FileResponse(path, media_type=_MEDIA_TYPES[".js"], headers={"Cache-Control": "private, max-age=604800"})


@app.get("/api/overview")
async def job_overview(viewer: ViewerDep, view: ViewDep, attempt: AttemptNumber = None) -> Response:
    return _json(await overview(viewer, view, attempt))


@app.get("/api/request")
async def submitted_request(job: JobDep) -> Response:
    return _json({"request": await job.cache.run(job.cache.client.request, job.app_id)})


@app.get("/api/log")
async def log_window(
    job: JobDep, log: _LogDep, side: Literal["newest", "after", "before"] = "newest", offset: _Offset = 0
) -> Response:
    return _json(await job.cache.run(_WINDOWS[side], log, offset))


@app.get("/api/log/search")
async def log_search(
    job: JobDep, log: _LogDep, text: Annotated[str, Query(min_length=1, max_length=200)], offset: _Offset = 0
) -> Response:
    return _json(await job.cache.run(logs.search, log, text, offset))


@app.get("/api/log/download")
async def log_download(job: JobDep, log: _LogDep) -> Response:
    size = (await job.cache.run(log.read, 0, 0)).size

    async def pages() -> AsyncIterator[bytes]:
        offset = 0
        while offset < size and (chunk := await job.cache.run(log.read, offset, min(_PAGE, size - offset))).data:
            offset = chunk.end
            yield chunk.data

    name = re.sub(r"[^\w.-]", "-", f"{job.app_id}.{log.replica}.{log.name}.log", flags=re.ASCII)
    headers = {
        "Content-Disposition": f'attachment; filename="{name}"',
        "Content-Length": str(size),
        "Content-Encoding": "identity",  # Otherwise Airflow compresses the whole log in its event loop.
    }
    return StreamingResponse(pages(), media_type="application/octet-stream", headers={**_HEADERS, **headers})


@app.get("/api/metrics")
async def metric_plots(
    job: JobDep, replica: str, stream: Literal["metrics", "usage"] = "metrics", ended: bool = False
) -> Response:
    """Return the plots of the first few replicas that write metrics or usage, always including ``replica``."""
    ended = ended and (await job.status()).ended
    client, names = job.cache.client, await job.replicas()
    if stream == "metrics" and replica not in names and replica.startswith(ITEM_PREFIX):
        file = await job.stream(replica, stream)
        own = (await job.cache.run(read_plots, client, {file: ended}))[file]
        return _json({"replicas": {replica: own} if own["size"] else {}, "writers": 0})
    plots, writers = await job.cache.run(replica_plots, client, job.app_id, names, stream, replica, ended)
    return _json({"replicas": plots, "writers": writers})


@app.get("/api/sweep/mapped")
async def mapped_sweep(viewer: ViewerDep, view: ViewDep, query: _TableQuery) -> Response:
    by_cluster, problem = await mapped_members(viewer, view.task)
    return _json(await compare(viewer, view.task.dag_id, by_cluster, query, problem))


@app.get("/api/sweep/items")
async def item_sweep(viewer: ViewerDep, view: ViewDep, job: JobDep, query: _TableQuery) -> Response:
    members = await job.cache.run(item_members, job.cache.client, job.app_id, await job.status())
    return _json(await compare(viewer, view.task.dag_id, {job.cache: members}, query))


@app.get("/report")
def report_page() -> Response:
    return _page("report.html")


@app.get("/api/report")
def usage_report(viewer: ViewerDep, since: _Since = "7d", format: Literal["json", "csv"] = "json") -> Response:
    try:
        report = build_report(parse_since(since, "since"), viewer.readable_dags())
    except TorchXError as error:
        raise HTTPException(422 if isinstance(error, InvalidJob) else 503, str(error)) from None
    if format == "json":
        return _json(report)
    headers = {**_HEADERS, "Content-Disposition": 'attachment; filename="torchx-report.csv"'}
    return Response(as_csv(report), headers=headers, media_type="text/csv")


def _page(name: str) -> Response:
    return FileResponse(_STATIC / name, headers={**_HEADERS, "Content-Security-Policy": _CSP})


def _json(content: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, _HEADERS, "application/json")
