"""How the suite submits its probe, and reads the marks that the probe leaves."""

import fcntl
import json
from dataclasses import dataclass, field
from pathlib import Path

from torchx.specs import AppDef, Resource, Role

from airflow_torchx.hooks import TorchXHook
from tests.labs import wait_until

PROBE = Path(__file__).with_name("probe.py")


@dataclass
class Cluster:
    scheduler: str
    python: str
    jobs: list = field(default_factory=list)

    @property
    def hook(self):
        """A new hook each time, so that nothing rests on one object's memory."""
        return TorchXHook("conformance")

    def role(self, *args, name="worker", **fields):
        fields.setdefault("resource", Resource(cpu=1, gpu=0, memMB=256))
        return Role(name=name, image="", entrypoint=self.python, args=[str(PROBE), *map(str, args)], **fields)

    def submit(self, *roles, hook=None, **options):
        self.jobs.append((hook or self.hook).submit(AppDef("conformance", list(roles)), **options))
        return self.jobs[-1]

    def run(self, *roles, **options):
        return self.submit(*roles, **options).wait(timeout=300)


@dataclass
class Marks:
    """The folder in which the probe leaves its marks."""

    folder: Path

    def __str__(self):
        return str(self.folder)

    def __getitem__(self, name):
        return (self.folder / name).stat().st_size if (self.folder / name).exists() else 0

    def add(self, name):
        (self.folder / name).write_text("x")

    def wait_for(self, name, count=1):
        wait_until(lambda: self[name] >= count, f"{count} marks named {name}")

    def seen_by(self, role, replica):
        return json.loads((self.folder / f"{role}.{replica}.json").read_text())

    @property
    def survivors(self):
        with (self.folder / "alive").open() as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False
