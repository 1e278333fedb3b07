"""A job that waits: for room under a limit, or in vain."""

import re

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.browser

REFUSE = """
echo "sbatch: error: QOSMaxSubmitJobPerUserLimit" >&2
echo "sbatch: error: Batch job submission failed: Job violates accounting/QOS policy" >&2
exit 1
"""


def test_a_task_that_waits_for_room_under_a_limit_says_so(site, run, endings, slurm_lab, show):
    run["crash"].wait("failed", try_number=2)  # The limit must not hold up the other tests' jobs.
    endings["moved"].wait("success")
    with slurm_lab.wrapped("sbatch", REFUSE):
        limited = site.trigger("limited")
        limited["train"].wait("running")
        tab = show(limited["train"])
        expect(tab.locator("#reason")).to_contain_text(re.compile("Why it waits: .*QOSMaxSubmitJobPerUserLimit"))
        expect(tab.locator("#summary .badge")).to_have_text("Pending")
        expect(tab.locator("#timeline li")).to_have_text(["Waiting to submit a job"])
        limited.mark("failed")


def test_each_job_of_a_task_that_moved_is_read_from_its_own_cluster(endings, show):
    endings["moved"].wait("success")
    tab = show(endings["moved"])
    labels = ["Job 1 of 2, page_cluster: Failed", "Job 2 of 2, page_local: Succeeded"]
    expect(tab.locator("#attempt option")).to_have_text(labels)
    expect(tab.locator("#timeline")).to_contain_text(re.compile("Fallback 1 submitted .* on page_local"))
    expect(tab.get_by_role("log")).to_contain_text("rate 0.1 is set")

    tab.get_by_label("Job", exact=True).select_option("0")
    expect(tab.locator("#summary")).to_contain_text(re.compile(r"FailedSlurm job \d+on page_cluster"))
    expect(tab.locator("#failure")).to_contain_text("Queue timeout")
    expect(tab.locator("#notice")).to_be_hidden()
