"""A death in words: what, where, the sizes, and what to do."""

from __future__ import annotations

import math
import os
import shlex
from collections.abc import Mapping
from typing import Any

from orchestrator.jobs import job_of
from orchestrator.kinds import oom_sizes
from orchestrator.record.result import Failure, Result
from orchestrator.report.labels import printable
from orchestrator.units import format_bytes

_WHAT = {
    "device": "ran out of memory",
    "host": "ran out of host memory",
    "shared_memory": "ran out of shared memory",
    "exception": "failed",
    "input": "failed",
    "killed": "was killed",
    "hang": "hung",
    "timeout": "reached its time limit",
    "preempted": "was preempted",
    "cancelled": "was cancelled",
    "early_exit": "left early",
    "lost": "was lost",
}
_FIXES_SHOWN = 6


def place(failure: Failure) -> str:
    parts = [
        f"rank {failure.rank}" if failure.rank is not None else None,
        f"step {failure.step}" if failure.step else None,
        failure.phase,
        "autotuning" if failure.autotuning else "compiling" if failure.compiling else None,
    ]
    return ", ".join(filter(None, parts))


def headline(result: Result) -> str:
    failure = result.failure
    if not failure:
        return (
            f"{result.id} finished all its steps." if result.is_final else f"{result.id} is {result.status}."
        )
    where = f" ({where})" if (where := place(failure)) else ""
    figures = oom_sizes(failure)
    detail = figures if failure.kind == "device" and figures else failure.message
    return printable(f"{result.id} {_WHAT.get(failure.kind, failure.kind)}{where}: {detail}")


def failure_lines(result: Result) -> list[str]:
    failure = result.failure
    assert failure
    files = {
        "log": failure.log,
        "stacks": failure.stacks and f"{os.path.dirname(failure.stacks[0])}/rank*.stack",
        "snapshot": failure.snapshot,
    }
    may_have_fixes = failure.kind == "device" and not result.fixes and job_of(result.config).uses_our_loop
    rows = [
        *(("batch", text) for text in filter(None, [batch_text(failure)])),
        *(("advice", text) for text in filter(None, [failure.advice, *result.baseline_notes])),
        *(("would fit", fix_line(fix)) for fix in result.fixes[:_FIXES_SHOWN]),
        *(
            [("fixes", f"orchestrator explain --fixes {shlex.quote(short_path(result.dir))}")]
            * may_have_fixes
        ),
        *((name, short_path(f"{result.dir}/{file}")) for name, file in files.items() if file),
    ]
    return [headline(result), *(printable(f"  {name:<9} {text}") for name, text in rows)]


def batch_text(failure: Failure) -> str:
    """The shapes of the batch that ran out, beside the usual ones."""
    died, usual = failure.batch_shapes, failure.usual_shapes
    own, others = (" ".join(str(list(shape)) for shape in each) for each in (died, usual))
    if not usual or died == usual:
        return own + ", as usual" * bool(usual)
    factor = sum(map(math.prod, died)) / max(1, sum(map(math.prod, usual)))
    return f"{own}, which is {factor:.3g} times the usual {others}"


def fix_line(fix: Mapping[str, Any]) -> str:
    flops, time = fix.get("extra_flops_ratio"), fix.get("extra_time_ratio")  # 0.1 recorded no time
    facts = [
        f"predicted {format_bytes(fix.get('needed_bytes') or fix.get('device_bytes'))}",
        f"{time:+.0%} time" if time is not None else f"{flops:.0%} more FLOPs" if flops else None,
        "changes the numbers" if fix.get("changes_numbers") else None,
    ]
    return f"{shlex.join(map(str, fix.get('overrides', ())))}  ({', '.join(filter(None, facts))})"


def short_path(path: str) -> str:
    relative = os.path.relpath(path)
    return path if relative.startswith("..") else relative
