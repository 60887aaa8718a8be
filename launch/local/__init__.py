"""The workstation launcher."""

from orchestrator.launch.local.launcher import LocalLauncher

__all__ = ["LocalLauncher"]
