import pytest

from tests.labs.gpus import FakeGpus
from tests.ui.site import install_dags, signed_in, start_server


@pytest.fixture(scope="package")
def site(airflow_lab, slurm_lab, tmp_path_factory):
    install_dags(airflow_lab, slurm_lab)
    gpus = FakeGpus(tmp_path_factory.mktemp("gpus"))
    gpus.set_all({"utilization.gpu": 87, "memory.used": 30720})
    (slurm_lab.bin / "nvidia-smi").symlink_to(gpus.bin / "nvidia-smi")
    yield airflow_lab
    (slurm_lab.bin / "nvidia-smi").unlink()


@pytest.fixture(scope="package")
def run(site, slurm_lab):
    """The DAG whose jobs run on Slurm, two of them for ever."""
    run = site.trigger("training")
    yield run
    run.mark("failed")
    slurm_lab.cancel_all()


@pytest.fixture(scope="package")
def endings(site):
    """The DAG whose tasks end in every way."""
    return site.trigger("endings")


@pytest.fixture(scope="package")
def sweeps(site):
    return site.trigger("sweeps")


@pytest.fixture(scope="package")
def server(airflow_lab, run, endings, sweeps):
    with start_server(airflow_lab) as server:
        yield server


@pytest.fixture(scope="package")
def browser(server):
    with signed_in(server, viewport={"width": 1280, "height": 800}) as context:
        yield context


@pytest.fixture
def page(browser):
    page, errors = browser.new_page(), []
    page.on("pageerror", lambda error: errors.append(error) if "/torchx/" in (error.stack or "") else None)
    yield page
    page.close()
    assert errors == []


@pytest.fixture
def sign_in(browser, server):
    """Return a function that makes the browser another user's, until the test ends."""
    yield lambda user: browser.add_cookies([server.cookie(user)])
    browser.add_cookies([server.cookie("viewer")])


@pytest.fixture
def show(page, server):
    """Open a task's page by itself, which spares loading Airflow's own."""

    def open_page(task):
        page.goto(str(server.get("/", task).url))
        return page

    return open_page


@pytest.fixture
def show_in_airflow(page, server):
    """Open a task's tab, and return its frame."""

    def open_tab(task):
        page.goto(f"{server.address(task)}/plugin/torchx")
        return page.frame_locator("iframe[title=TorchX]")

    return open_tab
