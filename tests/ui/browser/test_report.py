"""The report, as a page in Airflow's menu."""

import csv
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.labs import wait_until

pytestmark = pytest.mark.browser


def test_the_menu_leads_to_the_report_with_its_plots_table_and_csv(run, sweeps, server, page):
    run["crash"].wait("failed", try_number=2)
    wait_until(lambda: all(sweeps["mapped", index].state == "success" for index in range(3)), timeout=300, interval=1)
    page.goto(f"{server.url}/dags")
    page.get_by_role("button", name="Browse").click()
    page.get_by_role("menuitem", name="TorchX report").click()
    report = page.frame_locator("iframe[title='TorchX report']")

    crash = report.get_by_role("row").filter(has_text="crash").filter(has_text="training")
    expect(crash).to_contain_text("2 application")
    expect(report.locator("#kinds")).to_contain_text("Application")
    expect(report.locator("#hosts")).to_contain_text(re.compile(r"n\d"))
    expect(report.locator(".barlayer .point").first).to_be_attached()

    report.get_by_role("button", name="Task", exact=True).click()
    names = report.locator("tbody td:nth-child(2)").all_inner_texts()
    assert names.index("crash") < names.index("mapped")
    with page.expect_download() as download:
        report.get_by_text("Download CSV").click()
    table = csv.DictReader(Path(download.value.path()).read_text(encoding="utf-8-sig").splitlines())
    assert [row["runs"] for row in table if (row["dag_id"], row["task_id"]) == ("sweeps", "mapped")] == ["3"]

    crash.get_by_role("link", name="crash").click()
    expect(page).to_have_url(f"{server.url}/dags/training/tasks/crash")


def test_the_report_has_only_the_dags_that_the_viewer_may_read(run, sweeps, server, page, sign_in):
    run["crash"].wait("failed", try_number=2)
    sweeps["mapped", 0].wait("success")
    sign_in("outsider")
    page.goto(f"{server.url}/torchx/report")
    expect(page.get_by_role("link", name="sweeps", exact=True).first).to_be_visible()
    expect(page.get_by_role("link", name="training", exact=True)).to_have_count(0)
    assert "training," not in server.get("/api/report", run["crash"], "outsider", format="csv").text
    assert "since='soon' is not" in server.get("/api/report", run["crash"], since="soon").json()["detail"]
