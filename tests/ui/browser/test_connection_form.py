"""The Test button of Airflow's connections page."""

import re

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.browser


def test_the_test_button_needs_no_port_and_names_each_fault(airflow_lab, server, page, sign_in, tmp_path):
    (tmp_path / "a-file").touch()
    cases = {
        "form_good": ({"job_root": str(tmp_path)}, "form_good: .* is writable; slurm answers"),
        "form_root": ({"job_root": str(tmp_path / "a-file")}, "form_root: .*a-file' is not a writable folder"),
        "form_python": ({"python": "/no/python"}, "form_python: .*/no/python' is no Python"),
    }
    for name, (cfg, _) in cases.items():
        airflow_lab.add_connection(name, {"conn_type": "torchx", "extra": {"scheduler": "slurm", "cfg": cfg}})
    sign_in("admin")
    page.goto(f"{server.url}/connections?name_pattern=form_")
    for name, (_, message) in cases.items():
        page.get_by_role("row").filter(has_text=name).get_by_role("button", name="Test Connection").click()
        toast = page.get_by_role("status").filter(has_text=f"{name}:")
        expect(toast).to_contain_text("Successful" if name == "form_good" else "Failed")
        expect(toast).to_contain_text(re.compile(message))
