"""The commit that a run's code came from."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Collection
from pathlib import Path
from typing import Any

_SECONDS = 10


def describe(files: Collection[Path]) -> dict[str, Any]:
    """Of the repository that holds the first file, or the working folder. Nothing, where there is none.

    Untracked files, such as `runs/`, make a tree dirty only if the job runs them.
    """
    home = next(iter(files)).parent if files else Path.cwd()

    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(home), *arguments]
        return os.fsdecode(subprocess.run(command, capture_output=True, check=True, timeout=_SECONDS).stdout)

    try:
        root, commit = git("rev-parse", "--show-toplevel", "HEAD").splitlines()
        home = Path(root)
        ours = [f":(literal){file}" for file in files if file.is_relative_to(root) and file.is_file()]
        changed = git("status", "--porcelain", "--untracked-files=no")
        untracked = ours and git("ls-files", "--others", "--exclude-standard", "--", *ours)
    except (OSError, ValueError, subprocess.SubprocessError):
        return {}
    return {"commit": commit, "dirty": bool(changed or untracked)}
