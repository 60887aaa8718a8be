"""Host memory of a rank with its loader workers and other children. A page that they share counts once."""

from __future__ import annotations

import contextlib
import re
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from orchestrator import processes

_SECONDS_BETWEEN_SAMPLES = 0.25
_SHARE_OF_A_CORE = 0.02  # the kernel walks every page of a process to answer


class HostMemory(NamedTuple):
    resident: int = 0
    of_files: int = 0
    """The part that only caches files, and that the kernel can take back."""


def of_process(pid: int | str = "self") -> HostMemory:
    sizes = _sizes(f"/proc/{pid}/status")
    return HostMemory(sizes["VmRSS"], sizes["RssFile"])


def follow_children(pid: int) -> Iterator[HostMemory]:
    """What the descendants of `pid` hold beyond what it holds itself, again and again."""
    earlier: set[int] = set()
    while True:
        began, children = time.thread_time(), set(processes.descendants(pid))
        # Until it has called exec, a new child may show all of its parent's memory as its own.
        yield _beyond(pid, children & earlier) if children & earlier else HostMemory()
        earlier = children
        time.sleep(max(_SECONDS_BETWEEN_SAMPLES, (time.thread_time() - began) / _SHARE_OF_A_CORE))


def _beyond(pid: int, children: set[int]) -> HostMemory:
    own = _sizes(f"/proc/{pid}/smaps_rollup")
    theirs = sum((_sizes(f"/proc/{child}/smaps_rollup") for child in children), Counter[str]())
    parent = of_process(pid)
    # Private pages leave out what children share only with each other. Proportional ones leave out what
    # the parent shares with other ranks. Neither counts a page twice.
    proportional = sum(sizes[name] for sizes in (own, theirs) for name in ("Pss_Anon", "Pss_Shmem"))
    written = max(theirs["Private_Dirty"], proportional - (parent.resident - parent.of_files))
    return HostMemory(written + theirs["Private_Clean"], theirs["Private_Clean"])


def _sizes(path: str) -> Counter[str]:
    with contextlib.suppress(OSError):
        found = re.findall(r"^(\w+):\s+(\d+) kB", Path(path).read_text(errors="replace"), re.MULTILINE)
        return Counter({name: int(size) * 1024 for name, size in found})
    return Counter()
