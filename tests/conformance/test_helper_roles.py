"""A job with a server that never exits, whose client writes TensorBoard events."""

import pytest
from torchx.specs import AppState

from airflow_torchx.client.tensorboard import ScalarReader
from tests.conformance.harness import Marks
from tests.labs import free_port


@pytest.fixture(scope="module")
def marks(tmp_path_factory, cluster):
    return Marks(tmp_path_factory.mktemp("marks"))


@pytest.fixture(scope="module")
def done(cluster, marks):
    from tensorboardX import SummaryWriter

    with SummaryWriter(f"{marks}/events") as writer:
        writer.add_scalar("train/loss", 0.1, 7)
    port = free_port()
    server, client = cluster.role("serve", marks, port, name="server"), cluster.role("ask_server", marks, port)
    return cluster.run(client, server, helper_roles=["server"])


def test_the_job_ends_with_the_role_that_found_the_helper(done, marks):
    assert (done.state, done.result) == (AppState.SUCCEEDED, "served")
    assert [replica["state"] for replica in done.replicas] == ["SUCCEEDED", "CANCELLED"]
    assert not marks.survivors


def test_its_tensorboard_scalars_can_be_read(cluster, done):
    reader = ScalarReader(cluster.hook.client, done.handle.rpartition("/")[2])
    assert reader.read(ended=True).columns == {"train/loss": ([7], [0.1])}
    assert reader.read(ended=True).columns == {}
