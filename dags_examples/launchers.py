"""
### One task for each launcher, and an existing sbatch script

They run on the connection `slurm`, whose nodes need PyTorch, nvidia-resiliency-ext, Nsight Systems and Ray. All but the
script would run on any other scheduler too.
"""

from airflow.sdk import DAG, task

from airflow_torchx.launchers import FaultTolerance, Nsys, SlurmRay, SlurmTemplate, Torchrun
from airflow_torchx.operators import TorchXOperator

SITE_TEMPLATE = """
#!/bin/bash
echo Experiment {{ experiment | quote }} on "$(hostname)"
nice -n 5 {{ command }}
"""

with DAG(
    "torchx_launchers",
    params={"ranks": 2},
    default_args={"torchx_conn_id": "slurm", "workspace": "trainer"},
    doc_md=__doc__,
):
    TorchXOperator(
        task_id="torchrun",
        entrypoint="train_ddp.py",
        launcher=Torchrun(nproc_per_node="{{ params.ranks }}", nsys=Nsys(trace=["nvtx"])),
    )

    TorchXOperator(
        task_id="template",
        entrypoint="python3",
        args=["train.py"],
        launcher=SlurmTemplate(template_inline=SITE_TEMPLATE, template_vars={"experiment": "{{ run_id }}"}),
    )

    TorchXOperator(task_id="script", script="trainer/train.sbatch")

    @task.torchx(launcher=FaultTolerance(rank_heartbeat_timeout=120, max_restarts=3))
    def fault_tolerant(steps):
        from nvidia_resiliency_ext.fault_tolerance import RankMonitorClient

        monitor = RankMonitorClient()
        monitor.init_workload_monitoring()
        for _ in range(steps):
            monitor.send_heartbeat()
        monitor.shutdown_workload_monitoring()
        return steps

    @task.torchx(launcher=SlurmRay(), num_replicas=2, cpu=1, memMB="2G")
    def on_ray(numbers):
        import ray

        @ray.remote
        def square(number):
            return number * number

        ray.init()
        return {"nodes": len(ray.nodes()), "squares": ray.get([square.remote(number) for number in numbers])}

    fault_tolerant(10)
    on_ray([1, 2, 3])
