"""Rank 1 hangs in its first run."""

import os
import time
from pathlib import Path

from nvidia_resiliency_ext.fault_tolerance import RankMonitorClient

monitor = RankMonitorClient()
monitor.init_workload_monitoring()
monitor.send_heartbeat()
restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
while not restarts:
    time.sleep(0.2)
    if os.environ["RANK"] == "0":
        monitor.send_heartbeat()
monitor.shutdown_workload_monitoring()
if os.environ["RANK"] == "0":
    Path(os.environ["FAULT_TOL_FINISHED_FLAG_FILE"]).touch()
    Path(os.environ["TORCHX_RESULT_FILE"]).write_text(str(restarts))
