"""Everything that the loop needs, put together from a spec."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from orchestrator import plugins
from orchestrator.errors import InputError
from orchestrator.recompute.plan import RecomputePlan
from orchestrator.spec import Spec
from orchestrator.train import compiling, parallel, randomness
from orchestrator.train.batches import Batch, Batches, to_device
from orchestrator.train.workload import Workload
from orchestrator.withheld import reveal

Wrap = Callable[[nn.Module, Spec, torch.device], nn.Module]


@dataclass(frozen=True)
class Training:
    """One rank's share of a run."""

    spec: Spec
    workload: Workload
    device: torch.device
    model: nn.Module
    """The model as its author wrote it, with its own parameter names."""
    runner: nn.Module
    """The same model inside its wrappers: what the loop calls."""
    optimizer: torch.optim.Optimizer | None
    scaler: torch.amp.GradScaler
    batches: Batches
    eval_batches: Callable[[], Batches]
    to_device: Callable[[Batch], Batch]
    autocast: Callable[[], contextlib.AbstractContextManager[object]]
    replays_cuda_graphs: bool


def build(
    spec: Spec,
    workload: Workload,
    device: torch.device,
    rank: int = 0,
    recompute: RecomputePlan | None = None,
    parallelize: Wrap = parallel.parallelize,
    compile_model: Wrap = compiling.compile_model,
) -> Training:
    """Wrappers go on in this order: precision, recomputation, execution mode or compile, parallelism.

    With DDP outermost, Dynamo never meets DDP's own code, so every graph break is the model's.
    """
    runner = model = build_model(spec, workload, device)
    if recompute:
        from orchestrator.recompute.apply import apply_plan

        apply_plan(model, recompute)
    if spec.compile.wrapper:
        runner = plugins.load(spec.compile.wrapper)(runner, **reveal(spec.compile.options))
    runner = parallelize(compile_model(runner, spec, device), spec, device)
    runner.train(spec.mode == "train")

    # Ranks share their initial weights, but not their dropout masks.
    randomness.seed(spec.seed + 1_000_003 * rank)
    world_size, precision = spec.world_size, spec.precision
    eval_size = (spec.eval.batch_size or spec.batch_size // spec.accumulate) // world_size
    eval_source = getattr(workload, "eval_batches", workload.batches)
    return Training(
        spec=spec,
        workload=workload,
        device=device,
        model=model,
        runner=runner,
        optimizer=parallel.optimizer_for(model, spec),
        scaler=torch.amp.GradScaler(device.type, enabled=precision.autocast == "float16"),
        batches=Batches(workload.batches, spec.batch_per_rank, rank, world_size),
        eval_batches=functools.partial(Batches, eval_source, eval_size, rank, world_size),
        to_device=functools.partial(to_device, device=device, dtype=getattr(torch, precision.parameters)),
        autocast=functools.partial(torch.autocast, device.type, getattr(torch, precision.autocast))
        if precision.autocast
        else contextlib.nullcontext,
        replays_cuda_graphs=spec.device == "cuda" and compiling.uses_cuda_graphs(spec.compile),
    )


def build_model(spec: Spec, workload: Workload, device: torch.device) -> nn.Module:
    """The bare model, seeded and in its precision."""
    randomness.seed(spec.seed)
    model = workload.model()
    if not isinstance(model, nn.Module):
        raise InputError(f"model() must return an nn.Module, but gave a {type(model).__name__}")
    if spec.precision.parameters != "float32":
        model.to(getattr(torch, spec.precision.parameters))
    # FSDP moves one block at a time, so that the whole model never has to fit on a card.
    return model if spec.parallel.name == "fsdp" else model.to(device)
