"""Real DDP, ZeRO and FSDP on one rank, in a process group whose collectives only allocate."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from orchestrator.spec import Spec
from orchestrator.tracing.hollow import internals
from orchestrator.tracing.hollow.tracer import HollowTracer
from orchestrator.tracing.trace import Kind
from orchestrator.train import parallel


@contextlib.contextmanager
def simulated(spec: Spec, tracer: HollowTracer) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if spec.world_size > 1 or spec.parallel.name != "ddp" or spec.optimizer.name == "algoperf":
            stack.enter_context(internals.lone_rank(spec.world_size))
        if spec.parallel.name == "fsdp":
            stack.enter_context(_resizable_storages(tracer))
        yield


def parallelize(model: nn.Module, spec: Spec) -> nn.Module:
    runner = parallel.parallelize(model, spec, torch.device("cpu"))
    if isinstance(runner, DistributedDataParallel):
        runner.register_comm_hook(None, _reduced)
    return runner


def _reduced(state: object, bucket: Any) -> Any:
    """All-reduce works in place. DDP's own hook would wait for a result that this group never gives."""
    done: torch.futures.Future[torch.Tensor] = torch.futures.Future()
    done.set_result(bucket.buffer())
    return done


# DDP checks these, and would find the text of postponed annotations.
_reduced.__annotations__ = {"bucket": dist.GradBucket, "return": torch.futures.Future[torch.Tensor]}


@contextlib.contextmanager
def _resizable_storages(tracer: HollowTracer) -> Iterator[None]:
    """FSDP frees a gathered weight by shrinking its storage to nothing, which a hollow one only pretends."""

    def size(storage: Any) -> int:
        return getattr(storage, "resized_to", storage.nbytes())

    def resize(storage: Any, new_size: int) -> Any:
        storage.resized_to = new_size
        tracer.recount(storage, new_size, Kind.PARAMETERS)
        return storage

    with mock.patch.multiple(torch.UntypedStorage, size=size, resize_=resize):
        yield
