"""`orchestrator explain`"""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import sys
from pathlib import Path
from typing import Any

from orchestrator.cli import exit_codes
from orchestrator.errors import InputError
from orchestrator.explain import Diagnosis, diagnose_file, diagnose_stream
from orchestrator.kinds import OOM_KINDS, oom_sizes


def main(arguments: argparse.Namespace) -> int:
    source = Path(os.path.expanduser(arguments.source))
    if arguments.source == "-":
        diagnosis = diagnose_stream(sys.stdin.buffer)
    elif source.exists() and not source.is_dir():
        diagnosis = diagnose_file(source)
    else:
        return _explain_run(arguments)
    if arguments.json:
        print(json.dumps(dataclasses.asdict(diagnosis), indent=2))
    else:
        print("\n".join(_lines(diagnosis)))
    return exit_codes.DONE


def _lines(diagnosis: Diagnosis) -> list[str]:
    rows = {
        "kind": diagnosis.kind if diagnosis.kind != "none" else None,
        "cause": diagnosis.cause,
        "rank": diagnosis.rank,
        "device": diagnosis.device_index,
        "sizes": oom_sizes(diagnosis) or None,
        "evidence": diagnosis.evidence or None,
        "advice": diagnosis.advice or None,
    }
    return [diagnosis.summary, *(f"  {name:<9} {value}" for name, value in rows.items() if value is not None)]


def _explain_run(arguments: argparse.Namespace) -> int:
    from orchestrator import schema
    from orchestrator.cli import output
    from orchestrator.control import lifecycle, planning
    from orchestrator.record import lookup
    from orchestrator.record.result import Failure
    from orchestrator.report.failures import failure_lines, headline

    try:
        found = lookup.find([arguments.source], Path(arguments.out))
    except InputError as error:
        raise InputError(f"{arguments.source} is not a log file, and {error}") from None
    found, results = lifecycle.settle_readable(found)
    if not found:
        raise InputError(f"no run in {arguments.source} can be read")
    # Of a folder of runs, the one to explain is the latest that died.
    result = next((each for each in reversed(results) if each.failure), results[-1])
    if arguments.fixes:
        run = found[results.index(result)]
        planning.add_fixes(run)
        result = lifecycle.settle([run])[0]
    failure = result.failure or Failure()
    document: dict[str, Any] = schema.dump(failure) | {
        "id": result.id,
        "status": result.status,
        "oom": failure.kind in OOM_KINDS,
        "kind": failure.kind if failure.kind in (*OOM_KINDS, "killed") else "none",
        "summary": headline(result),
        "advice": " ".join(filter(None, [failure.advice, *result.baseline_notes])),
        "failure": result.failure,
        "fixes": result.fixes,
    }
    if arguments.json:
        output.print_json(document)
    else:
        for line in failure_lines(result) if result.failure else [headline(result)]:
            output.console().print(line, soft_wrap=True)
    return exit_codes.DONE
