"""From laid-out runs to their results. The command and the API both go this way."""

from __future__ import annotations

from collections.abc import Sequence

from orchestrator.control import creating, lifecycle, planning, probing
from orchestrator.control.launchers import by_launcher
from orchestrator.record.folder import Run
from orchestrator.record.snapshot import Sources


def submit(runs: Sequence[Run], is_sweep: bool, detach: bool, code: Sources | None = None) -> None:
    """Raises PredictedOom, with nothing written, if one of them clearly cannot fit."""
    probing.check_models([run.spec for run in runs])
    plans = planning.check(runs, is_sweep)
    lifecycle.start(runs, detach, before_sending=lambda: planning.save(runs, plans), code=code)


def conclude(runs: Sequence[Run], is_sweep: bool) -> Run | None:
    """Once they have ended. Gives the one run that was asked for, with the fixes for an OOM; None of a sweep."""
    alone = None if is_sweep else next(filter(creating.is_requested, reversed(runs)), None)
    if alone:
        planning.add_fixes(alone)
    return alone


def ended_by_interrupt(runs: Sequence[Run]) -> list[Run]:
    """Ctrl-C ends the runs on this machine, with their twins. A cluster's jobs go on."""
    local = [run for launcher, members in by_launcher(runs) if not launcher.is_cluster for run in members]
    return lifecycle.with_script_twins(local)
