"""What finding a script's steps costs: CPU time of the same loop with and without `orchestrator.monitor()`."""

from __future__ import annotations

import contextlib
import operator
import statistics
import time

import torch
from torch import nn

import orchestrator

ROUNDS, STEPS = 30, 100
MODELS = {"1 layer of width 8": (1, 8), "24 layers of width 128": (24, 128)}


def seconds_per_step(model: nn.Module, optimizer: torch.optim.Optimizer, inputs: torch.Tensor) -> float:
    """The median, which leaves out the first steps: each of those writes a record."""
    seconds = []
    for _ in range(STEPS):
        began = time.process_time()
        optimizer.zero_grad()
        model(inputs).mean().backward()
        optimizer.step()
        seconds.append(time.process_time() - began)
    return statistics.median(seconds)


def main() -> None:
    torch.set_num_threads(1)
    for name, (depth, width) in MODELS.items():
        model = nn.Sequential(
            *(nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width)) for _ in range(depth))
        )
        optimizer, inputs = torch.optim.SGD(model.parameters(), lr=0), torch.randn(64, width)
        times: dict[bool, list[float]] = {False: [], True: []}
        for watched in (False, True) * ROUNDS:
            with orchestrator.monitor(device="cpu") if watched else contextlib.nullcontext():
                times[watched].append(seconds_per_step(model, optimizer, inputs))
        # By neighbouring rounds, since the machine's speed drifts by more than is measured.
        added = statistics.median(map(operator.sub, times[True], times[False]))
        plain = statistics.median(times[False])
        extra = f"{added * 1e3:+.2f} ms ({added / plain:+.1%})"
        print(f"{name}: {plain * 1e3:.2f} ms a step, {extra} when monitored")


if __name__ == "__main__":
    main()
