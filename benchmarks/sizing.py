"""What `size` costs, and how good its answer is: `python -m benchmarks.sizing [8b] [70b] [exhaustive]`."""

from __future__ import annotations

import sys

import orchestrator
from benchmarks.predict_speed import cost, seconds
from benchmarks.reporting import report
from orchestrator.config.cell import Invocation
from orchestrator.config.loading import load_cells
from orchestrator.parallel.faults import layout_faults
from orchestrator.predict.client import Request, plan_each
from orchestrator.predict.plan import Plan
from orchestrator.predict.sizing.choices import choices, settings_of

_KEYS = ("num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size")
_LLAMAS = {"8b": ((32, 4096, 32, 14336), 30), "70b": ((80, 8192, 64, 28672), 60)}
_SMALL = "workload=gpt workload.layers=2 workload.width=512 workload.vocab_size=4096 workload.seq_len=1024"
_SMALL_CASES = ("batch_size=4 memory.limit=300MiB", "batch_size=4 memory.limit=180MiB")


def llama(name: str) -> list[str]:
    shape = dict(zip(_KEYS, _LLAMAS[name][0], strict=True))
    shape |= {"num_key_value_heads": 8, "vocab_size": 128_256, "max_position_embeddings": 8192}
    return [
        *("workload=hf", "workload.name=llama", "workload.seq_len=4096"),
        *(f"+workload.args.{key}={value}" for key, value in shape.items()),
    ]


def against_exhaustive(overrides: list[str], gpus: int) -> None:
    base = load_cells(Invocation((*overrides, f"launcher.gpus_per_node={gpus}")), "plan")[0][0].spec
    specs = [base.changed(settings_of(base, choice)) for choice in choices(base, ())]
    specs = [spec for spec in specs if not any(layout_faults(spec))]
    plans = [
        each for each in plan_each(specs, Request(fixes=False, max_batch=False)) if isinstance(each, Plan)
    ]
    fastest = min(plan.step_seconds or 0 for plan in plans if plan.verdict == "fits")
    ours = orchestrator.size(*overrides, max_gpus=gpus).layouts[-1]
    detail = f"{len(specs)} layouts; {' '.join(ours.overrides)}"
    report(f"{overrides[-1]}: step time over the best of all", ours.step_seconds / fastest, 1, detail=detail)


def main() -> None:
    wanted = sys.argv[1:] or [*_LLAMAS, "exhaustive"]
    base = seconds([sys.executable, "-c", "import torchvision"])
    for name in filter(wanted.__contains__, _LLAMAS):
        job = [*llama(name), "gpu=h100_80gb", "precision=bf16", "batch_size=128"]
        taken, resident = cost([sys.executable, "-m", "orchestrator", "size", *job])
        report(
            f"Llama {name}, over import torchvision", taken / base, _LLAMAS[name][1], detail=f"{taken:.0f} s"
        )
        report(f"Llama {name}, memory", resident / 1e9, 4, " GB")
    for case in _SMALL_CASES if "exhaustive" in wanted else ():
        against_exhaustive(f"{_SMALL} gpu=h100_80gb {case}".split(), 2)


if __name__ == "__main__":
    main()
