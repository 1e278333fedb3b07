"""Describe the Ray cluster that `ray.init()` finds. Arguments: EXIT_CODE [FOLDER in which to wait for another job]."""

import json
import os
import socket
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


@ray.remote(num_cpus=0)
def look():
    return [socket.gethostname(), os.environ.get("GREETING"), os.environ["HOME"]]


def status_without_token(url):
    try:
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url).status
    except urllib.error.HTTPError as error:
        return error.code


ray.init()
for folder in sys.argv[2:]:
    Path(folder, os.environ["GREETING"]).touch()
    while len(os.listdir(folder)) < 2:
        time.sleep(0.2)

on_each = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in ray.nodes()]
seen = {
    "nodes": sorted(ray.get([look.options(scheduling_strategy=where).remote() for where in on_each])),
    "cpus": ray.cluster_resources()["CPU"],
    "free_gpus": ray.available_resources().get("GPU"),
    "address": os.environ["RAY_ADDRESS"],
    "from_setup": os.environ.get("FROM_SETUP"),
}
if dashboard := os.environ.get("RAY_API_SERVER_ADDRESS"):
    seen["dashboard"] = [dashboard, status_without_token(f"{dashboard}/api/jobs/")]
Path(os.environ["TORCHX_RESULT_FILE"]).write_text(json.dumps(seen))
sys.exit(int(sys.argv[1]))
