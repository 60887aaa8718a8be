"""Which cluster owns a job. Clusters that share a file system each count their jobs from 1."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass

from orchestrator.errors import LaunchError
from orchestrator.launch.slurm import commands
from orchestrator.record.folder import Run


class OtherCluster(LaunchError):
    """The job's own cluster cannot be asked from here."""


@dataclass(frozen=True)
class Owner:
    sent_to: str | None
    """The cluster that the job was sent to by name."""
    name: str | None
    controller: str | None

    @classmethod
    def of(cls, run: Run) -> Owner:
        job = run.read_job() or {}
        origin = job["submitted_on"] if isinstance(job.get("submitted_on"), dict) else {}
        return cls(
            *(
                str(each) if each else None
                for each in (job.get("cluster"), origin.get("name"), origin.get("controller"))
            )
        )

    def locate(self) -> str | None:
        """What to give Slurm's commands as `--clusters`."""
        if self.sent_to or not self.name:
            return self.sent_to or os.environ.get("SLURM_CLUSTERS")
        here = commands.identity()
        if here == {"name": self.name, "controller": self.controller}:
            return None
        with contextlib.suppress(LaunchError):
            if here["name"] != self.name and commands.identity(self.name)["controller"] == self.controller:
                return self.name  # the two share their accounting
        raise OtherCluster(
            f"its job is on another Slurm cluster, {self.name}, which cannot be asked from here"
        )
