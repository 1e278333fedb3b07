"""The tab of jobs on a real Slurm, some of them over SSH, and on a real Ray."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from playwright.sync_api import expect

from airflow_torchx.ui.status_cache import PERIOD
from tests.labs import wait_until
from tests.ui.site import large

pytestmark = pytest.mark.browser

MARKUP = "<script>window.hacked = 1</script><img src=x onerror='window.hacked = 1'>"
ASSETS = ["/static/main.js", "/plotly.js"]
REPORT = ["/report", "/api/report"]
LOG_ROUTES = ["/api/log", "/api/log/search", "/api/log/download"]
JOB_ROUTES = ["/api/overview", "/api/request", "/api/metrics", "/api/sweep/items", *LOG_ROUTES]
ROUTES = ["/", "/api/sweep/mapped", *JOB_ROUTES]
QUERY = {"replica": "worker/0", "text": "loss"}


@pytest.fixture(scope="module", autouse=True)
def _submitted(run):
    run["crash"].wait("failed", try_number=2)
    wait_until(lambda: run["train"].xcom("handle") and run["held"].xcom("handle"), timeout=300, interval=1)


def last_step(tab):
    return int(tab.locator("#lines > div:last-child > div:last-child").inner_text().split()[3])


def points(tab):
    return tab.locator("#plots .js-plotly-plot").first.evaluate("plot => plot.data.map(trace => trace.x.at(-1))")


def test_the_link_leads_to_a_tab_with_growing_logs_and_a_moving_curve_in_airflows_theme(run, server, page):
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(f"{server.address(run['train'])}/details")
    link = page.get_by_role("link", name="TorchX job").get_attribute("href")
    assert link == server.address(run["train"]).partition("/airflow")[2] + "/plugin/torchx"
    page.get_by_role("link", name="TorchX", exact=True).click()
    tab = page.frame_locator("iframe[title=TorchX]")

    expect(tab.locator("#summary")).to_contain_text(re.compile(r"RunningSlurm job \d+.*2 replicas"))
    expect(tab.locator("#replicas > *")).to_have_text([re.compile(rf"worker/{n}n\dRunning") for n in (0, 1)])
    expect(tab.locator("#legend > *")).to_have_text(["worker/0", "worker/1"])
    expect(tab.locator("#plots figcaption").first).to_contain_text("losslast ")
    step, plotted = last_step(tab), points(tab)
    wait_until(lambda: last_step(tab) > step and min(points(tab)) > max(plotted), "more lines and points")

    newest = tab.locator("#lines > div:last-child > div:last-child")
    expect(newest).to_be_in_viewport(ratio=0.9)
    assert 760 < sum(map(tab.locator("#log").bounding_box().get, ("y", "height"))) <= 800

    tab.get_by_role("button", name="Resources").click()
    captions = [r"CPUlast .* cores", r"Memorylast \d+ MB", "GPUlast 87%", "GPU memorylast 30 GB"]
    expect(tab.locator("#usage-plots figcaption")).to_have_text([re.compile(each) for each in captions])
    expect(tab.locator("#usage-plots .scatterlayer .trace")).to_have_count(8)

    for scheme in ("dark", "light"):
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("html")).to_have_class(re.compile(scheme))
        background = page.evaluate("getComputedStyle(document.documentElement).backgroundColor")
        expect(tab.locator("body")).to_have_css("background-color", background)
    assert [url for url in asked if not url.startswith((server.url, "blob:"))] == []


def test_a_job_on_ray_shows_its_log_metrics_and_resources(airflow_lab, ray_lab, show):
    airflow_lab.add_connection("page_ray", ray_lab.connection)
    run = airflow_lab.trigger("on_ray")
    run["train"].wait("running")
    tab = show(run["train"])
    expect(tab.locator("#summary")).to_contain_text("RunningRay job")
    expect(tab.get_by_role("log")).to_contain_text("replica 0 step")
    expect(tab.locator("#plots .scatterlayer .trace")).to_have_count(4)
    tab.get_by_role("button", name="Resources").click()
    expect(tab.locator("#usage-plots .scatterlayer .trace")).to_have_count(4)
    run.mark("failed")
    expect(tab.locator("#summary .badge")).to_have_text("Cancelled")


def test_a_failed_job_shows_its_culprit_first_and_its_markup_as_text(run, server, show):
    tab = show(run["crash"])
    expect(tab.locator("main h2").first).to_have_text(
        re.compile(rf"worker/1 on n\d: ValueError: bad batch {re.escape(MARKUP)}")
    )
    tab.get_by_role("button", name="Traceback").click()
    expect(tab.get_by_label("Traceback")).to_contain_text("in load_batch")
    expect(tab.locator("#replicas [aria-selected=true]")).to_have_text(re.compile(r"worker/1n\dCulpritexit 1"))
    expect(tab.get_by_role("log")).to_contain_text(MARKUP)
    expect(tab.locator("#plots figcaption span")).to_have_text(["loss", "weight", MARKUP])
    last = server.get("/api/metrics", run["crash"], **QUERY).json()["replicas"]["worker/1"]["curves"]["loss"]["y"][-1]
    expect(tab.locator("#plots figcaption b").first).to_have_text(f"{last:.4g}")
    expect(tab.locator("#metrics-note")).to_have_text(re.compile(r"\d broken lines skipped"))
    story = ["Submitted job", "Restarting", "Failed", "Try 2 submitted job", "Restarting", "Failed"]
    expect(tab.locator("#timeline li")).to_contain_text(story)

    tab.get_by_role("button", name="Submitted request").click()
    expect(tab.locator("#request pre")).to_contain_text("#SBATCH")
    assert "hunter2" not in tab.content()
    assert tab.locator("main script, main img").count() == 0
    assert tab.evaluate("window.hacked") is None

    tab.keyboard.press("Escape")
    expect(tab.locator("#attempt option")).to_have_text([f"Job {n} of 2, try {n}: Failed" for n in (1, 2)])
    tab.get_by_label("Job", exact=True).select_option("0")
    expect(tab.locator("#facts")).to_contain_text(run["crash"].xcom("attempts")[0]["handle"])


def test_the_keyboard_alone_chooses_a_replica_searches_its_log_and_downloads_it(run, show):
    tab = show(run["train"])
    expect(tab.get_by_role("log")).to_contain_text("replica 0 step")

    def tab_to(selector):
        for _ in range(30):
            tab.keyboard.press("Tab")
            if tab.evaluate("selector => document.activeElement.matches(selector)", selector):
                return
        raise AssertionError(f"The Tab key never reaches {selector}")

    tab_to("#replicas > *")
    tab.keyboard.press("ArrowDown")
    expect(tab.get_by_role("log")).to_contain_text("replica 1 step")
    tab.keyboard.type("/STEP 2 loss\n")
    expect(tab.locator("#found-note")).to_have_text("1 matching line in the whole log")
    tab_to("#download")
    with tab.expect_download() as download:
        tab.keyboard.press("Enter")
    assert Path(download.value.path()).read_text().startswith("replica 1 step 1 loss")
    tab_to("#matches > *")
    tab.keyboard.press("Enter")
    expect(tab.locator(".hit")).to_contain_text("replica 1 step 2 loss")
    expect(tab.locator("#follow")).to_have_attribute("aria-pressed", "false")


def test_a_pending_job_says_why_and_until_when_and_a_task_not_started_is_empty(run, show):
    tab = show(run["held"])
    expect(tab.locator("#summary")).to_contain_text("Pending")
    expect(tab.locator("#reason")).to_have_text(re.compile(r"Why it waits: BeginTimeExpected to start at \d{4}-"))
    expect(show(run["evaluate"]).locator("#empty")).to_contain_text("This task has not started")


def test_ten_tabs_ask_slurm_once_a_period_as_one_does(run, server, slurm_lab, tmp_path):
    journal, began = tmp_path / "calls", time.monotonic()
    noting = f'[ -z "$PAGE_SERVER" ] || echo "$REAL" >> {journal}; exec "$REAL" "$@"'

    def tab(_):
        """Ask what an open tab asks, without its pauses, until a poll must have fallen due."""
        while True:
            last = time.monotonic() > began + PERIOD
            for route in ("/api/overview", "/api/log", "/api/metrics"):
                server.get(route, run["held"], **QUERY).raise_for_status()
            if last:
                return

    with slurm_lab.wrapped("squeue", noting), slurm_lab.wrapped("sacct", noting), ThreadPoolExecutor(10) as tabs:
        list(tabs.map(tab, range(10)))
    periods = time.monotonic() // PERIOD - began // PERIOD + 1
    assert 1 <= len(journal.read_text().splitlines()) <= periods


def test_without_its_cluster_the_page_shows_xcom_and_says_so(run, show, slurm_lab):
    with slurm_lab.wrapped("squeue", 'echo "Unable to contact slurm controller (connect failure)" >&2; exit 1'):
        tab = show(run["train"])
        expect(tab.locator("#notice")).to_contain_text("cannot be reached: Unable to contact slurm controller")
        expect(tab.locator("#facts")).to_contain_text(run["train"].xcom("handle"))
    expect(tab.locator("#notice")).to_be_hidden()
    expect(tab.get_by_role("log")).to_contain_text("replica 0 step")


def test_every_route_refuses_without_a_login_or_permission_on_the_dags_logs(run, server):
    from airflow_torchx.ui.app import app

    assert {route.path.replace("{name}", "main.js") for route in app.routes} == {*ROUTES, *REPORT, *ASSETS}

    def answers(user, routes):
        return {server.get(route, run["train"], user, **QUERY).status_code for route in routes}

    assert answers("viewer", ROUTES + REPORT + ASSETS) == {200}
    assert answers(None, ROUTES + REPORT + ASSETS) == {401}
    assert answers("outsider", ROUTES) == answers("no_logs", ROUTES) == {403}


def test_a_sensor_shows_another_dags_job_only_to_those_who_may_read_both(run, server, airflow_lab):
    sensor = airflow_lab.trigger("watching", {"handle": run["crash"].xcom("handle")})["wait"]
    sensor.wait("failed")
    assert server.get("/api/log", sensor, **QUERY).json()["lines"][0].startswith("replica 0 step 1")
    assert server.get("/", sensor, "outsider").status_code == 200
    assert {server.get(route, sensor, "outsider", **QUERY).status_code for route in JOB_ROUTES} == {403}


def test_a_request_cannot_name_a_job_or_a_file(run, server):
    train, other = run["train"], run["crash"].xcom("handle")
    assert server.get("/api/overview", train, handle=other).json()["job"]["handle"] == train.xcom("handle")
    assert server.get("/api/log", train, replica="../worker/0").status_code == 404
    assert server.get("/api/log", train, replica="worker/0", stream="../plan.json").status_code == 422
    assert server.get("/api/log", train, replica="worker/0", offset=-1).status_code == 422
    assert server.get("/api/log", run["evaluate"], replica="worker/0").status_code == 404
    assert server.get("/api/overview", run["no_such_task"]).status_code == 404
    assert server.get("/static/..%2Fapp.py", train).status_code == 404


def test_256_replicas_a_gigabyte_and_a_million_points_leave_the_page_small_and_the_server_flat(run, server, show):
    task = run["large"]
    task.wait("success")
    large.enlarge(task.xcom("job_dir"), sparse=True)
    before = server.process.memory_info().rss
    tab = show(task)
    expect(tab.locator("#replicas > *")).to_have_count(large.REPLICAS)
    expect(tab.get_by_role("log")).to_contain_text("the last line")
    expect(tab.locator("#plots .plot")).to_have_attribute("aria-label", re.compile("1,000,000 points"))
    for _ in range(6):
        first = tab.locator("#lines > :first-child > :first-child")
        text = first.inner_text()
        tab.locator("#earlier").click()
        expect(first).not_to_have_text(text)
    assert tab.locator("#lines div div").count() <= 4000
    assert tab.locator("#plots .plot").evaluate("plot => plot.data[0].x.length") < 1100
    assert server.process.memory_info().rss - before < 50 << 20

    tab.locator("#replicas > *").first.press("End")
    expect(tab.locator("#replica-caption")).to_have_text("worker/255 · gpu-31 · Succeeded · exit 0")


def test_list_names_each_jobs_task_and_finds_the_one_that_outlived_it(run, server, airflow_lab):
    def listed(*argv):
        return json.loads(airflow_lab.cli("torchx", "list", "--conn-id", "page_cluster", "-o", "json", *argv))

    run["held"].process().kill()  # No hook fires, and no try is left.
    run["held"].wait("failed")
    # One task's unreadable state must not hide the others' jobs, nor its own.
    airflow_lab.sql("UPDATE task_state_store SET value = '{}' WHERE run_id = %s AND task_id = 'crash'", run.run_id)
    assert "cannot be read" in server.get("/api/overview", run["crash"]).json()["detail"]
    jobs = {job["task_id"]: job for job in listed() if job["run_id"] == run.run_id}
    assert {task: job["orphan"] for task, job in jobs.items()} == {
        "crash": None,
        "held": "its task ended as failed",
    }
    assert [job for job in listed("--orphans") if job["dag_id"] == "training"] == [jobs["held"]]
