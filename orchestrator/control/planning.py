"""Prediction around a run: the check before it queues, and the fixes after it has run out."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from orchestrator import schema
from orchestrator.analysis import store
from orchestrator.analysis.summary import RunRecords
from orchestrator.config.cell import Cell
from orchestrator.config.hardware import is_cluster
from orchestrator.control.creating import is_requested
from orchestrator.devices import CUDA, device_of
from orchestrator.errors import InputError, warn
from orchestrator.predict.client import Listener, Request, plan_each
from orchestrator.predict.plan import Plan
from orchestrator.record.files import write_json
from orchestrator.record.folder import Run
from orchestrator.report.advice import script_advice
from orchestrator.report.failures import fix_line
from orchestrator.report.labels import printable
from orchestrator.spec import Spec
from orchestrator.units import format_bytes

_FIXES_IN_A_REFUSAL = 3
_MOST_STEPS = 1000


class PredictedOom(InputError):
    def __init__(self, message: str, plans: Sequence[Plan]) -> None:
        super().__init__(message)
        self.plans = plans


def can_plan(spec: Spec) -> bool:
    return spec.job.can_plan_on_cpu or device_of(spec).is_card


def plan_cells(
    cells: Sequence[Cell], steps: int | None, on_card: bool, listen: Listener = lambda _: None
) -> list[Plan | InputError]:
    if steps is not None and not 1 <= steps <= _MOST_STEPS:
        raise InputError(f"--steps {steps}: a plan follows from 1 to {_MOST_STEPS} steps")
    if on_card and not all(device_of(cell.spec).is_card for cell in cells):
        raise InputError("--on-card needs a GPU on this machine; leave it out, and name a card with gpu=")
    return plan_each([cell.spec for cell in cells], Request(steps=steps, on_card=on_card), listen)


def check(runs: Sequence[Run], is_sweep: bool) -> dict[str, Plan]:
    """Plans for the runs that want one, by run id. Refuses if one that was asked for clearly cannot fit."""
    checked = [run for run in runs if _wants_check(run.spec) and is_requested(run)]
    planned = _plans(checked, fixes=False if is_sweep else None) if checked else []
    doomed = [(run, plan) for run, plan in planned if plan.verdict == "oom" and run.spec.on_oom == "stop"]
    if doomed:
        lines = [
            "predicted to run out of memory, so nothing was queued; add check_plan=false to go on anyway"
        ]
        for run, plan in doomed:
            lines.append(f"  {_need(run, plan)}")
            lines += [f"    {line}" for line in script_advice(plan)]
            fixes = sorted(plan.fixes, key=lambda fix: fix.changes_numbers)[:_FIXES_IN_A_REFUSAL]
            lines += [f"    would fit: {fix_line(schema.dump(fix))}" for fix in fixes]
        raise PredictedOom("\n".join(lines), [plan for _, plan in planned])
    for run, plan in planned:
        if plan.verdict in ("tight", "oom"):
            warn(f"the prediction is {plan.verdict}: {_need(run, plan)}")
    # A plan for a card says nothing about what a run on the CPU measures.
    return {run.id: plan for run, plan in planned if _for_planning(run.spec) == run.spec}


def save(runs: Sequence[Run], plans: dict[str, Plan]) -> None:
    for run in runs:
        if run.id in plans:
            write_json(run.dir / "plan.json", schema.dump(plans[run.id]))


def add_fixes(run: Run) -> None:
    """Predict the ways out of this run's OOM, once, and keep them in its folder.

    That imports the run's workload, so it is done only for the user's own runs.
    """
    result, attempt = store.load(run), run.latest()
    ran_out = result.failure is not None and result.failure.kind == "device"
    if not ran_out or not can_plan(run.spec) or attempt.read("fixes"):
        return
    if not run.is_ours:
        warn(
            "no fixes are predicted for a run that was made elsewhere; give its overrides to `orchestrator plan`"
        )
        return
    from orchestrator.predict.after_oom import fixes_after_oom

    warn("looking for changes that would fit (Ctrl-C skips this)")
    try:
        with contextlib.chdir(run.manifest.cwd):
            attempt.mark("fixes", fixes=schema.dump(fixes_after_oom(attempt, result)))
    except (InputError, OSError) as error:
        warn(f"no fixes could be predicted: {error}")
    except KeyboardInterrupt:
        return
    store.save(run, store.against_baseline(run, RunRecords(run).result()))


def _plans(runs: Sequence[Run], fixes: bool | None) -> list[tuple[Run, Plan]]:
    answers = plan_each([_for_planning(run.spec) for run in runs], Request(fixes=fixes, max_batch=False))
    for answer in answers:
        if isinstance(answer, InputError):
            warn(f"going on without a prediction: {answer}")
    return [(run, answer) for run, answer in zip(runs, answers, strict=True) if isinstance(answer, Plan)]


def _need(run: Run, plan: Plan) -> str:
    sizes = f"{format_bytes(plan.needed_bytes)} of {format_bytes(plan.capacity_bytes)}"
    return printable(f"{' '.join(run.manifest.overrides)} needs {sizes} on each rank")


def _wants_check(spec: Spec) -> bool:
    if spec.check_plan == "auto":
        return bool(spec.gpu.name) and is_cluster(spec)
    return bool(spec.check_plan)


def _for_planning(spec: Spec) -> Spec:
    """As in `plan`, a card implies CUDA."""
    return spec.changed({"device": CUDA.name}) if spec.gpu.name else spec
