"""The DAG that a newcomer triggers after `make ui`."""

import shutil

import pytest
from playwright.sync_api import expect

from tests.labs import ROOT, wait_until

pytestmark = pytest.mark.browser


def test_the_demo_has_a_curve_to_watch_a_sweep_and_a_failure(airflow_lab, show):
    shutil.copytree(ROOT / "dags_examples/trainer", airflow_lab.dags / "trainer", dirs_exist_ok=True)
    airflow_lab.add_dags("demo", ROOT / "dags_examples/demo.py")
    run = airflow_lab.trigger("torchx_demo")
    try:
        run["train"].wait("running")
        tab = show(run["train"])
        plot = tab.locator("#plots .plot").first
        first = plot.get_attribute("aria-label")
        expect(plot).not_to_have_attribute("aria-label", first)
        expect(tab.locator("#summary .badge")).to_have_text("Running")

        wait_until(lambda: run["sweep", 3].state == "failed", timeout=300, interval=1)
        expect(show(run["sweep", 3]).locator("#failure h2")).to_contain_text("the loss has diverged")
        tab.get_by_role("button", name="Compare sweep").click()
        expect(tab.locator("#sweep .scatterlayer .trace")).to_have_count(4)
    finally:
        run.mark("failed")
