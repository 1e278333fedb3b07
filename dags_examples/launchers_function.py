"""
### A sweep of plain functions

`@task.torchx` sends a function's own lines to the cluster, so it imports what it needs inside itself. The nodes need
neither Airflow nor this provider.
"""

from airflow.sdk import DAG, task

with DAG("torchx_functions", doc_md=__doc__):

    @task
    def rates():
        return [0.001, 0.1, 1.5]

    @task.torchx(cpu=1, memMB="1G")
    def descend(rate, target, steps=50):
        import socket

        guess = 0.0
        for _ in range(steps):
            guess -= rate * 2 * (guess - target)
        return {"rate": rate, "error": abs(guess - target), "host": socket.gethostname()}

    @task
    def pick_best(trials):
        return min(trials, key=lambda trial: trial["error"])

    pick_best(descend.partial(target=3).expand(rate=rates()))
