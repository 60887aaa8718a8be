"""Predicted against measured step times on an H100: `python -m benchmarks.step_times`."""

from __future__ import annotations

import itertools
import statistics

from benchmarks.card_peaks import plan_all, read_rows, spec_of
from benchmarks.reporting import report
from orchestrator.predict.client import required


def main() -> None:
    # The rows with recomputation hold the cost of the replay that was measured, which was several times today's.
    rows = [row for row in read_rows("step-times.jsonl") if "recompute=" not in row["arguments"]]
    specs = list(map(spec_of, rows))
    predicted = [required(plan).step_seconds or 0 for plan in plan_all(specs)]
    measured = [row["step_seconds"] for row in rows]
    errors = [100 * (ours / theirs - 1) for ours, theirs in zip(predicted, measured, strict=True)]
    for row, error in zip(rows, errors, strict=True):
        print(f"{1000 * row['step_seconds']:6.1f} ms {error:+6.1f}%  {row['arguments']}")
    report(
        "median error",
        statistics.median(map(abs, errors)),
        10,
        "%",
        f"{min(errors):+.1f}% to {max(errors):+.1f}%",
    )
    variants = [
        (a, b)
        for a, b in itertools.combinations(range(len(rows)), 2)
        if specs[a].workload.name == specs[b].workload.name
    ]
    swapped = sum((predicted[a] < predicted[b]) != (measured[a] < measured[b]) for a, b in variants)
    report("pairs of one model's variants in the wrong order", swapped, 0, detail=f"of {len(variants)}")


if __name__ == "__main__":
    main()
