"""Comparing the members of a sweep."""

import re

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.browser


def rows(tab):
    return tab.locator("#sweep tbody th")


def test_a_loss_that_became_nan_is_marked_and_its_lines_keep_their_other_values(sweeps, show):
    sweeps["mapped", 2].wait("success")
    tab = show(sweeps["mapped", 2])
    expect(tab.locator("#plots figcaption")).to_have_text(["losslast NaN", "tokenslast 2,000"])
    expect(tab.locator("#plots .not-finite")).to_have_text("NaN")
    expect(tab.locator("#plots .annotation-text")).to_have_text("NaN")
    assert tab.locator("#plots .plot").first.evaluate("plot => plot.layout.shapes.map(line => line.x0)") == [11]


def test_mapped_tasks_are_compared_sorted_and_opened(sweeps, page, show_in_airflow):
    for index in range(3):
        sweeps["mapped", index].wait("success")
    tab = show_in_airflow(sweeps["mapped", 0])
    tab.get_by_role("button", name="Compare sweep").click()
    expect(tab.locator("#sweep thead button")).to_have_text(["#", "State", "--rate", "score", "loss", "tokens"])
    expect(tab.locator("#sweep tbody tr").last.locator("> *")).to_have_text(
        ["2", "Succeeded", "2", "0.345", "NaN", "2,000"]
    )
    expect(tab.locator("#sweep .scatterlayer .trace")).to_have_count(3)

    for order in (["1", "0", "2"], ["0", "1", "2"]):  # The run that diverged never comes first.
        tab.get_by_role("button", name="loss").click()
        expect(rows(tab)).to_have_text(order)
    tab.get_by_label("Metric", exact=True).select_option("tokens")
    expect(tab.locator("#sweep .plot")).to_have_attribute("aria-label", "tokens of 3 members")

    rows(tab).nth(1).click()
    expect(page).to_have_url(re.compile("/airflow/dags/sweeps/.*/tasks/mapped/mapped/1/plugin/torchx"))
    expect(tab.get_by_role("log")).to_contain_text("rate 0.1 is set")


def test_each_shows_its_progress_and_its_items_are_compared_and_opened(sweeps, show, slurm_lab):
    sweeps["items"].wait("running")
    tab = show(sweeps["items"])
    expect(tab.locator("#progress")).to_contain_text(
        re.compile(r"2 done, 1 running, 1 failed, 1 waiting · about .* left")
    )
    tab.get_by_role("button", name="Compare items").click()
    states = ["Succeeded", re.compile("Failed .*CUDA out of memory"), "Succeeded", "Running", "Pending"]
    expect(tab.locator("#sweep .state")).to_have_text(states)
    expect(tab.locator("#sweep thead button")).to_have_text(["#", "State", "rate", "score", "loss", "tokens"])
    expect(tab.locator("#sweep .scatterlayer .trace")).to_have_count(3)

    slurm_lab.ssh("sh", "-c", "touch ~/page-go")
    expect(tab.locator("#progress")).to_have_text("4 done, 0 running, 1 failed, 0 waiting")
    for order in (["4", "3", "0", "2", "1"], ["2", "0", "3", "4", "1"]):
        tab.get_by_role("button", name="score").click()
        expect(rows(tab)).to_have_text(order)
    rows(tab).first.click()
    expect(tab.get_by_role("log")).to_have_text("rate 0.1 is set", use_inner_text=True)
    expect(tab.locator("#legend")).to_have_text("item 2")
    expect(tab.locator("#plots figcaption").first).to_have_text("losslast 0.1353")
