"""Triggers share one socket to Airflow, which reads it slowly."""

import asyncio
import socket

from airflow_torchx.triggers import task_log


def test_a_flood_never_fills_the_socket_lets_others_through_and_is_read_before_it_counts_as_logged(monkeypatch):
    ours, airflows = socket.socketpair()
    monkeypatch.setattr(task_log, "_channel", lambda: ours)
    ours.setblocking(False)  # A write that would block raises.
    flood, read = [f"line {number}" for number in range(50_000)], bytearray()

    async def write(lines):
        await task_log.write(lambda _, record: ours.sendall(f"{record}\n".encode()), lines)
        assert f"{lines[-1]}\n".encode() in read

    async def both():
        asyncio.get_running_loop().add_reader(airflows, lambda: read.extend(airflows.recv(4096)))
        await asyncio.gather(write(flood), write(["quiet"]))

    with ours, airflows:
        asyncio.run(both())
    lines = read.decode().splitlines()
    assert lines.index("quiet") < len(flood) / 10
    assert [line for line in lines if line != "quiet"] == flood
