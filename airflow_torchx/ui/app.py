"""The routes under ``/torchx``. They only read."""

from __future__ import annotations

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
from airflow_torchx.ui.access import AttemptNumber, JobDep, SightingDep, ViewerDep, permitted_dag
from airflow_torchx.ui.metrics import Digest
from airflow_torchx.ui.overview import overview
from airflow_torchx.ui.stream import Stream

_STATIC = Path(__file__).with_name("static")
_MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css"}
_ASSETS = {path.name: path for path in _STATIC.iterdir() if path.suffix in _MEDIA_TYPES}
_PRIVATE = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
# Even a slip in the page's code could run no script of a job's. Plotly writes inline styles.
_POLICY = "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src data:; base-uri 'none'; frame-ancestors 'self'"
_WINDOWS = {"newest": logs.newest, "after": logs.after, "before": logs.before}
_DOWNLOAD_PAGE = 1 << 20
_MOST_PLOTTED = 4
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
    return FileResponse(_STATIC / "index.html", headers={**_PRIVATE, "Content-Security-Policy": _POLICY})


@app.get("/static/{name}")
def asset(name: str) -> Response:
    if name not in _ASSETS:
        raise HTTPException(404)
    return FileResponse(_ASSETS[name], media_type=_MEDIA_TYPES[_ASSETS[name].suffix], headers=_PRIVATE)


@app.get("/plotly.js")
def plotting_library() -> Response:
    """Serve the copy in Plotly's own Python package, without importing that."""
    package = find_spec("plotly")
    if not (package and package.origin):
        raise HTTPException(404, "The plotly package is not installed.")
    path = Path(package.origin).with_name("package_data") / "plotly.min.js"
    return FileResponse(path, media_type=_MEDIA_TYPES[".js"], headers={"Cache-Control": "private, max-age=604800"})


@app.get("/api/overview")
async def job_overview(viewer: ViewerDep, seen: SightingDep, attempt: AttemptNumber = None) -> Response:
    return _json(await overview(viewer, seen, attempt))


@app.get("/api/request")
async def submitted_request(job: JobDep) -> Response:
    return _json({"request": await job.board.run(job.board.client.request, job.app_id)})


@app.get("/api/log")
async def log_window(
    job: JobDep, log: _LogDep, side: Literal["newest", "after", "before"] = "newest", offset: _Offset = 0
) -> Response:
    return _json(await job.board.run(_WINDOWS[side], log, offset))


@app.get("/api/log/search")
async def log_search(
    job: JobDep, log: _LogDep, text: Annotated[str, Query(min_length=1, max_length=200)], offset: _Offset = 0
) -> Response:
    return _json(await job.board.run(logs.search, log, text, offset))


@app.get("/api/log/download")
async def log_download(job: JobDep, log: _LogDep) -> Response:
    size = (await job.board.run(log.read, 0, 0)).size

    async def pages() -> AsyncIterator[bytes]:
        offset = 0
        while (
            offset < size and (chunk := await job.board.run(log.read, offset, min(_DOWNLOAD_PAGE, size - offset))).data
        ):
            offset = chunk.end
            yield chunk.data

    name = re.sub(r"[^\w.-]", "-", f"{job.app_id}.{log.replica}.{log.name}.log", flags=re.ASCII)
    headers = {
        "Content-Disposition": f'attachment; filename="{name}"',
        "Content-Length": str(size),
        "Content-Encoding": "identity",  # Else Airflow compresses all of it in its event loop.
    }
    return StreamingResponse(pages(), media_type="application/octet-stream", headers={**_PRIVATE, **headers})


@app.get("/api/metrics")
async def metric_plots(job: JobDep, replica: str, ended: bool = False) -> Response:
    """Plot the first few replicas that write metrics, and always the one named."""
    names = await job.replicas()
    chunks = await job.board.run(job.board.client.read, [LogRange(job.app_id, name, 0, 0, "metrics") for name in names])
    writers = [name for name, chunk in zip(names, chunks, strict=True) if chunk.size]
    plotted = writers[:_MOST_PLOTTED]
    if replica in writers and replica not in plotted:
        plotted[-1] = replica
    ended = bool(plotted) and ended and (await job.status()).ended
    plots = {}
    for name in plotted:
        file = await job.stream(name, "metrics")
        plots[name] = await job.board.run(_digest(file).catch_up, file, _PLOT_SECONDS / len(plotted), ended)
    return _json({"replicas": plots, "writers": len(writers)})


@cached(LRUCache(16 * _MOST_PLOTTED))
def _digest(file: Stream) -> Digest:
    return Digest()


def _json(content: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, _PRIVATE, "application/json")
