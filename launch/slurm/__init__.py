"""The Slurm launcher."""

from orchestrator.launch.slurm.launcher import SlurmLauncher

__all__ = ["SlurmLauncher"]
