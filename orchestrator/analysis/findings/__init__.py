"""What is worth a user's attention in a run's memory and speed, in plain words. A healthy run has nothing."""

from __future__ import annotations

import dataclasses
import pkgutil

from orchestrator import schema
from orchestrator.analysis.attribution import against, attribution_of, recorded
from orchestrator.analysis.findings.retained import retained
from orchestrator.record.digest import AttemptRecords
from orchestrator.record.result import Result

# Each takes the result, with the findings before it, and the latest records. It gives a Finding or None.
_FINDERS = (
    "growth:growth",
    "growth:host_growth",
    "peaks:cold_peak",
    "peaks:imbalance",
    "graph_breaks:graph_breaks",
    "near_miss:near_miss",
    "speed:input_bound",
    "speed:straggler",
)


def examine(result: Result, records: AttemptRecords) -> Result:
    """The result with the findings and attribution that need no baseline."""
    for name in _FINDERS:
        if finding := pkgutil.resolve_name(f"{__name__}.{name}")(result, records):
            result = dataclasses.replace(result, findings=(*result.findings, finding))
    died = result.failure.rank if result.failure else None
    detail = recorded(records, died) or recorded(records, result.worst_rank)
    if detail and not result.failure:  # the rank caught that exception, or it was a script's clean exit
        detail = dataclasses.replace(detail, failure=None)
    return dataclasses.replace(result, attribution=schema.dump(detail))


def examine_against(result: Result, baseline: Result | None) -> Result:
    """The result with what only a baseline shows, in place of what an earlier baseline showed."""
    findings = [each for each in result.findings if each.kind != "retained"]
    if detail := attribution_of(result):
        detail = against(detail, attribution_of(baseline) if baseline else None)
    if baseline:
        findings += retained(result, baseline, detail)
    return dataclasses.replace(result, findings=tuple(findings), attribution=schema.dump(detail))
