"""The tab's routes, under ``/torchx``. All of them are read-only."""

import re
from collections.abc import AsyncIterator
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from cachetools import LRUCache, cached
from fastapi import Depends, FastAPI, HTTPException, Query, Request
from fastapi.responses import FileResponse, Response, StreamingResponse

from airflow_torchx._compat.auth import get_user
from airflow_torchx.backends.client import LogRange
from airflow_torchx.exceptions import TorchXError
from airflow_torchx.ui import logs
from airflow_torchx.ui.access import AttemptNumber, Authorizer, JobDep, ViewDep, permitted_dag
from airflow_torchx.ui.logs import Stream
from airflow_torchx.ui.metrics import MetricsReader
from airflow_torchx.ui.overview import overview

_STATIC = Path(__file__).with_name("static")
_MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css"}
_ASSETS = {path.name: path for path in _STATIC.iterdir() if path.suffix in _MEDIA_TYPES}
_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
# No script in a job's output can run, even if the page's code has a bug. Plotly needs inline styles.
_CSP = "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src data:; base-uri 'none'; frame-ancestors 'self'"
_WINDOWS = {"newest": logs.newest, "after": logs.after, "before": logs.before}
_PAGE = 1 << 20
_MAX_PLOTTED = 4
_PLOT_SECONDS = 0.6

_Offset = Annotated[int, Query(ge=0, lt=2**53)]

app = FastAPI(openapi_url=None, dependencies=[Depends(get_user)])


@app.exception_handler(TorchXError)
def _unreachable(request: Request, error: TorchXError) -> Response:
    return _json({"detail": f"The job cannot be read: {error}"}, 503)


async def _log(job: JobDep, replica: str, stream: Literal["combined", "stdout", "stderr"] = "combined") -> Stream:
    return await job.stream(replica, stream)


_LogDep = Annotated[Stream, Depends(_log)]


@app.get("/", dependencies=[Depends(permitted_dag)])
def page() -> Response:
    return FileResponse(_STATIC / "index.html", headers={**_HEADERS, "Content-Security-Policy": _CSP})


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
async def job_overview(authorize: Authorizer, view: ViewDep, attempt: AttemptNumber = None) -> Response:
    return _json(await overview(authorize, view, attempt))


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
async def metric_plots(job: JobDep, replica: str, ended: bool = False) -> Response:
    """Return the plots of the first few replicas that write metrics, always including ``replica``."""
    names = await job.replicas()
    chunks = await job.cache.run(job.cache.client.read, [LogRange(job.app_id, name, 0, 0, "metrics") for name in names])
    writers = [name for name, chunk in zip(names, chunks, strict=True) if chunk.size]
    plotted = writers[:_MAX_PLOTTED]
    if replica in writers and replica not in plotted:
        plotted[-1] = replica
    ended = bool(plotted) and ended and (await job.status()).ended
    plots = {}
    for name in plotted:
        file = await job.stream(name, "metrics")
        plots[name] = await job.cache.run(_metrics_reader(file).update, file, _PLOT_SECONDS / len(plotted), ended)
    return _json({"replicas": plots, "writers": len(writers)})


@cached(LRUCache(16 * _MAX_PLOTTED))
def _metrics_reader(file: Stream) -> MetricsReader:
    return MetricsReader()


def _json(content: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, _HEADERS, "application/json")
