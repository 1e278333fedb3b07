"""Profiling with NVIDIA Nsight Systems."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from airflow_torchx.launchers.settings import Settings, templated
from airflow_torchx.models import collection_parsers, parsers
from airflow_torchx.runtime.macros import escape


@templated
@dataclass
class Nsys(Settings):
    """Run each process under ``nsys profile``. The task log says where each report is.

    :param folder: Where the reports go. A relative path starts at the job's folder.
    :param filename: nsys's pattern for a report's name. The process id is added to one that lacks it.
    :param trace: The APIs to trace.
    :param extra_args: More options for ``nsys profile``. They win over ours.
    :param gpu_metrics: Also sample the GPUs' counters, from the first process of each replica.
    """

    folder: str = "nsys_profile"
    filename: str = "profile_%h_%p"
    trace: Sequence[str] | str = ("nvtx", "cuda")
    extra_args: Sequence[str] | str = ()
    gpu_metrics: bool | str = False

    def arguments(self) -> list[str]:
        """Return the arguments of ``runtime/launchers/torchx_profile.py``."""
        filename = self._read("filename", parsers.text) or Nsys.filename
        if not re.search(r"%p|%q\{RANK\}", filename):
            filename = f"{filename.removesuffix('.nsys-rep')}_%h_%p"
        extra = self._read("extra_args", _options) or []
        trace = ",".join(self._read("trace", collection_parsers.names) or ["none"])
        ours = [("--trace", "-t", trace), ("--sample", "-s", "none"), ("--force-overwrite", "-f", "true")]
        # Tracing context switches can leave nsys spinning for minutes after the program has ended.
        ours.append(("--cpuctxsw", "--cpuctxsw", "none"))
        if self._read("gpu_metrics", parsers.boolean):
            ours.append(("--gpu-metrics-device", "--gpu-metrics-device", "all"))
        # nsys refuses an option that is given twice.
        options = [
            f"{name}={value}"
            for name, short, value in ours
            if not any(e.partition("=")[0] == name or e.startswith(short) for e in extra)
        ]
        return [
            escape(word) for word in (self._read("folder", parsers.text) or Nsys.folder, filename, *options, *extra)
        ]


def _options(value: object) -> Sequence[str]:
    options = collection_parsers.words(value)
    if any(re.match(r"--$|--output(=|$)|-o", option) for option in options):
        raise ValueError("names the report or the command; use folder and filename, and the task's entrypoint")
    return options
