"""The TorchX tab in Chromium: a very large job against a small one, and ten open tabs against one.

The large job's log and metrics are real files, written for it. Opening is timed until the log's last line shows, as the
median of 7. Slurm's commands are counted while no worker watches the job.
"""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from playwright.sync_api import BrowserContext, expect

from airflow_torchx.ui.status_cache import PERIOD
from benchmarks.table import Row
from benchmarks.timing import medians, seconds
from tests.labs.services import Task, start_airflow
from tests.labs.slurm import SlurmLab, start_slurm
from tests.ui.site import Server, install_dags, large, signed_in, start_server

DAG = """
from airflow.sdk import DAG
from airflow_torchx.operators import TorchXOperator

with DAG("sizes", default_args={"torchx_conn_id": "page_cluster"}):
    for name in ("small", "large"):
        TorchXOperator(task_id=name, entrypoint="echo", args=["the last line"])
    # No worker waits for this one, so every poll is the page's.
    fit = {"entrypoint": "python3", "args": ["fit.py"], "workspace": "page_job"}
    TorchXOperator(task_id="live", wait_for_completion=False, **fit)
"""
_PERIODS = 10


def measure() -> list[Row]:
    with start_slurm() as slurm, start_airflow() as airflow:
        install_dags(airflow, slurm)
        airflow.add_dags("sizes", DAG)
        run = airflow.trigger("sizes")
        run.wait()
        for service in ("scheduler", "triggerer", "dag-processor"):
            airflow.stop(service)
        large.enlarge(run["large"].xcom("job_dir"), sparse=False)
        with start_server(airflow) as server, signed_in(server) as browser:
            one, ten = (polls(browser, server, slurm, run["live"], tabs) for tabs in (1, 10))
            slurm.cancel_all()
            result = f"{ten} calls against {one}, in {_PERIODS * PERIOD:.0f} s"
            tabs = Row("Scheduler calls of ten open tabs, against one", result, "no more", ten <= one)
            return [*at_scale(browser, server, run["small"], run["large"]), tabs]


def at_scale(browser: BrowserContext, server: Server, small: Task, big: Task) -> list[Row]:
    page = browser.new_page()

    def show(url: str) -> None:
        page.goto(url)
        page.wait_for_function("() => document.querySelector('#lines').textContent.endsWith('the last line')")

    def plot() -> None:
        show(urls["big"])
        expect(page.locator("#plots .plot")).to_have_attribute("aria-label", re.compile(f"{large.POINTS:,} points"))

    def search() -> None:
        page.get_by_label("Search the log").fill(large.NEEDLE)
        page.keyboard.press("Enter")
        expect(page.locator("#found-note")).to_have_text("1 matching line in the whole log")

    def download() -> None:
        with page.expect_download() as started:
            page.get_by_text("Download").click()
        assert started.value.path().stat().st_size > large.LOG_BYTES

    urls = {"small": str(server.get("/", small).url), "big": str(server.get("/", big).url)}
    with memory(server) as samples:
        plotted, searched, downloaded = map(seconds, (plot, search, download))
    opened = medians({name: partial(show, url) for name, url in urls.items()}, 7)
    ratio, growth = opened["big"] / opened["small"], (max(samples) - samples[0]) / 1e6
    return [
        Row(
            "Opening the tab with 256 replicas, a 1 GB log and a million points, against a one-line job",
            f"{ratio:.1f}x its time ({opened['big']:.2f} s, {opened['small']:.2f} s)",
            "at most 3x",
            ratio <= 3,
        ),
        Row(
            "The API server's growth while it plots, searches and sends all of that",
            f"{growth:.0f} MB (plotted in {plotted:.1f} s, searched in {searched:.1f} s, sent in {downloaded:.1f} s)",
            "at most 50 MB",
            growth <= 50,
        ),
    ]


def polls(browser: BrowserContext, server: Server, slurm: SlurmLab, task: Task, tabs: int) -> int:
    url, pages = str(server.get("/", task).url), [browser.new_page() for _ in range(tabs)]
    for page in pages:
        page.goto(url)
        expect(page.get_by_role("log")).to_contain_text("loss")
    time.sleep(PERIOD - time.monotonic() % PERIOD)  # Both counts start at the same point of a period.
    with slurm.recording() as calls:
        time.sleep(_PERIODS * PERIOD)
    for page in pages:
        page.close()
    return len(calls)


@contextmanager
def memory(server: Server) -> Iterator[list[int]]:
    """Give the server's resident bytes, sampled throughout the block."""
    samples, done = [server.process.memory_info().rss], threading.Event()

    def sample() -> None:
        while not done.wait(0.05):
            samples.append(server.process.memory_info().rss)

    threading.Thread(target=sample).start()
    try:
        yield samples
    finally:
        done.set()
