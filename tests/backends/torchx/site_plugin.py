"""A site's scheduler. It really runs its jobs, with TorchX's local one, and can lose its answers."""

import dataclasses
from pathlib import Path

from torchx.schedulers import local_scheduler
from torchx.schedulers.api import ListAppResponse, Scheduler
from torchx.specs import AppDryRunInfo, runopts
from torchx.workspace.api import WorkspaceMixin


class Refused(Exception):
    status = 403


class SiteScheduler(WorkspaceMixin, Scheduler):
    def __init__(self, session_name):
        super().__init__("site", session_name)
        self.local = local_scheduler.create_scheduler(session_name)
        self.scheduled, self.deleted = [], set()
        self.down = self.loses_next_answer = False

    def _run_opts(self):
        opts = runopts()
        opts.add("log_dir", type_=str, help="Where logs go")
        opts.add("team", type_=str, required=True, help="Who pays")
        opts.add("priority", type_=int, default=0, help="May be negative")
        opts.add("labels", type_=dict[str, str], help="Free text")
        return opts

    def build_workspace_and_update_role(self, role, workspace, cfg):
        role.env["FILES"] = " ".join(sorted(path.name for path in Path(workspace).iterdir()))

    def _submit_dryrun(self, app, cfg):
        inner = self.local.submit_dryrun(app, {"log_dir": cfg["log_dir"]})
        return AppDryRunInfo((inner, cfg), lambda _: f"{inner.request.app_id} {dict(cfg)} {dataclasses.asdict(app)}")

    def schedule(self, dryrun_info):
        inner, cfg = dryrun_info.request
        if cfg["team"] == "broke":
            raise Refused("the team has no budget left")
        self.scheduled.append(self.local.schedule(inner))
        if self.loses_next_answer:
            self.loses_next_answer = False
            raise TimeoutError("timed out")
        return self.scheduled[-1]

    def describe(self, app_id):
        if self.down:
            raise ConnectionError("refused")
        return None if app_id in self.deleted else self.local.describe(app_id)

    def list(self, cfg=None):
        return [ListAppResponse(app_id, self.local.describe(app_id).state) for app_id in self.scheduled]

    def log_iter(self, *args, **kwargs):
        return self.local.log_iter(*args, **kwargs)

    def _cancel_existing(self, app_id):
        """Forget the job, as Kubernetes does."""
        self.local.cancel(app_id)
        self.deleted.add(app_id)


def create_scheduler(session_name, **_):
    return SiteScheduler(session_name)
