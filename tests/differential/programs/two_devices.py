"""Asks Lightning for two devices, and prints each process's rank."""

from lightning import Fabric

fabric = Fabric(accelerator="cpu", devices=2)
fabric.launch()
print(f"rank {fabric.global_rank} of {fabric.world_size}\n", end="")
fabric.barrier()
