"""Another process with the same connection: `client.py status HANDLE`, or `client.py race KEY FOLDER`."""

import json
import multiprocessing
import sys

from tests.conformance.harness import Cluster

RACERS = 4


def status(handle):
    return cluster.hook.job(handle).status().to_dict()


def race(key, folder):
    """Submit one key from several processes at the same moment, and return their handles."""
    forking = multiprocessing.get_context("fork")
    start, handles = forking.Barrier(RACERS), forking.Queue()

    def submit():
        start.wait()
        try:
            handles.put(cluster.submit(cluster.role("succeed", folder), key=key).handle)
        except Exception as error:
            handles.put(repr(error))

    for _ in range(RACERS):
        forking.Process(target=submit).start()
    return [handles.get() for _ in range(RACERS)]


if __name__ == "__main__":
    cluster = Cluster(scheduler="", python=sys.executable)
    print(json.dumps({"status": status, "race": race}[sys.argv[1]](*sys.argv[2:])))
