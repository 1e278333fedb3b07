"""Airflow's alarm, in a process of its own, as pytest keeps time by the same signal."""

import sys

from tests.labs import run

STUCK_IN_THE_LOG = """
import faulthandler, os

import structlog
from airflow.sdk.exceptions import AirflowTaskTimeout
from airflow.sdk.execution_time.timeout import timeout

from airflow_torchx.worker import timeout_alarm

faulthandler.dump_traceback_later(120, exit=True)
unread = structlog.BytesLogger(open(os.pipe()[1], "wb", buffering=0))
structlog.configure(processors=[lambda *_: b"x" * (1 << 20)], logger_factory=lambda *_: unread)
try:
    with timeout(3600):
        timeout_alarm.install_silent_handler()
        timeout_alarm.bring_forward(0.2)
        while True:
            structlog.get_logger().info("a line")
except AirflowTaskTimeout:
    print("timed out")
"""


def test_it_ends_a_task_that_is_in_the_middle_of_logging():
    assert run(sys.executable, "-c", STUCK_IN_THE_LOG).endswith("timed out\n")
