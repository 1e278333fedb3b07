"""hyperqueue_trials.py TRIALS SLOTS: run `true` that many times, with HyperQueue's server and worker on this host."""

import sys

from hyperqueue import Job, LocalCluster
from hyperqueue.cluster import WorkerConfig

trials, slots = map(int, sys.argv[1:])
with LocalCluster(worker_config=WorkerConfig(cores=slots)) as cluster:
    client, job = cluster.client(), Job()
    for trial in range(trials):
        job.program(["true", str(trial)], stdout=None, stderr=None)
    client.wait_for_jobs([client.submit(job)])
