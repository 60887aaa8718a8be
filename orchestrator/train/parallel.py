"""How ranks share a model: DDP, DDP with sharded optimizer state (ZeRO), or FSDP2."""

from __future__ import annotations

import contextlib

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from orchestrator.patches import Patches
from orchestrator.spec import Spec
from orchestrator.train.optimizers import build_optimizer, optimizer_class_and_arguments


def parallelize(model: nn.Module, spec: Spec, device: torch.device) -> nn.Module:
    if spec.parallel.name == "fsdp":
        return _shard(model, spec, device)
    if spec.world_size == 1 or spec.mode == "inference":
        return model
    return DistributedDataParallel(
        model,
        device_ids=[device] if device.type == "cuda" else None,
        bucket_cap_mb=spec.parallel.bucket_cap_mb,
        gradient_as_bucket_view=spec.parallel.gradient_as_bucket_view,
        find_unused_parameters=spec.parallel.find_unused_parameters,
    )


def optimizer_for(model: nn.Module, spec: Spec) -> torch.optim.Optimizer | None:
    if spec.mode == "inference" or spec.optimizer.name in ("none", "algoperf"):
        return None
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if spec.parallel.name != "zero":
        return build_optimizer(spec.optimizer, parameters)
    from torch.distributed.optim import ZeroRedundancyOptimizer

    optimizer_class, arguments = optimizer_class_and_arguments(spec.optimizer)
    return ZeroRedundancyOptimizer(parameters, optimizer_class, **arguments)


def local_optimizer(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """The optimizer that holds this rank's state. Under ZeRO it is an inner one."""
    return getattr(optimizer, "optim", optimizer)


def without_all_reduce(runner: nn.Module) -> contextlib.AbstractContextManager[object]:
    """For all micro-batches but the last. FSDP still reduces: else it would keep whole gradients."""
    return getattr(runner, "no_sync", contextlib.nullcontext)()


def reduce(values: torch.Tensor, operation: dist.ReduceOp.RedOpType) -> torch.Tensor:
    if dist.is_initialized() and dist.get_world_size() > 1:
        dist.all_reduce(values, operation)
    return values


def _shard(model: nn.Module, spec: Spec, device: torch.device) -> nn.Module:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    from orchestrator.recompute.blocks import repeated_blocks

    # FSDP calls these, which do nothing on the CPU, and which torch 2.6 lacks there.
    for method in ("record_event", "wait_event"):
        if not hasattr(torch.cpu.Stream, method):
            Patches().add(torch.cpu.Stream, method, lambda *_: None)
    mesh = init_device_mesh(device.type, (spec.world_size,))
    owners: dict[int, int] = {}
    for _, parameter in model.named_parameters(remove_duplicate=False):
        owners[id(parameter)] = owners.get(id(parameter), 0) + 1
    for _, block in repeated_blocks(model):
        # A tied parameter must be in one group, and only the root's holds all of its users.
        if all(owners[id(parameter)] == 1 for parameter in block.parameters()):
            fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    return model
