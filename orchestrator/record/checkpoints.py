"""Which checkpoints a run has, by their folders' names alone."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

_NAME = re.compile(r"step-(\d+)")


def by_step(folders: Iterable[Path]) -> dict[int, Path]:
    """Oldest first. Of several folders, the first that has any counts: the run's own comes before older ones."""
    for folder in folders:
        found = {
            int(match[1]): path for path in folder.glob("step-*") if (match := _NAME.fullmatch(path.name))
        }
        if found:
            return dict(sorted(found.items()))
    return {}
