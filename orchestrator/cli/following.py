"""Wait for runs with their progress in view, and act on Ctrl-C."""

from __future__ import annotations

import contextlib
import shlex
import signal
from collections.abc import Iterator, Sequence
from pathlib import Path

from orchestrator.cli import output
from orchestrator.control import lifecycle, submitting
from orchestrator.record.folder import Run
from orchestrator.record.result import Result
from orchestrator.report.progress import ProgressView


class Interrupted(Exception):
    def __init__(self, results: list[Result]) -> None:
        self.results = results


def follow(runs: Sequence[Run]) -> tuple[list[Run], list[Result]]:
    """On Ctrl-C, local runs are ended and a cluster's are left running. Then it raises Interrupted."""
    console = output.console(stderr=True)
    try:
        with terminate_as_interrupt(), ProgressView(console) as view:
            return lifecycle.wait(runs, view.update)
    except KeyboardInterrupt:
        if local := submitting.ended_by_interrupt(runs):
            console.print("Ending every rank...")
            lifecycle.cancel(local)
        if going_on := [run for run in runs if run not in local]:
            console.print("Detached: the job goes on.")
            say_how_to_follow(going_on)
        raise Interrupted(lifecycle.settle(runs)) from None


def say_how_to_follow(runs: Sequence[Run]) -> None:
    def name(last: str) -> str:
        folder = runs[-1].dir.parent
        return shlex.quote(last if folder == Path("runs").resolve() else str(folder / last))

    together = name(runs[-1].manifest.group if len(runs) > 1 else runs[0].id)
    for verb, target in (("status", together), ("logs -f", name(runs[-1].id)), ("cancel", together)):
        output.console(stderr=True).print(f"  orchestrator {verb} {target}", soft_wrap=True)


@contextlib.contextmanager
def terminate_as_interrupt() -> Iterator[None]:
    """SIGTERM, as from `timeout`, means what Ctrl-C means. So does SIGINT where a shell had us ignore it."""
    previous = {
        signum: signal.signal(signum, signal.default_int_handler)
        for signum in (signal.SIGTERM, signal.SIGINT)
    }
    try:
        yield
    finally:
        for signum, handler in previous.items():
            signal.signal(signum, handler)
