"""The private parts of torch's dispatcher that prediction uses. Those of its compiler are in `compiled`."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch._C import DispatchKey
from torch._ops import OpOverload as Op
from torch.utils._python_dispatch import TorchDispatchMode as DispatchMode
from torch.utils._python_dispatch import _disable_current_modes as untraced
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

__all__ = ["DispatchMode", "Op", "tree_leaves", "tree_map", "tree_map_only", "untraced"]

COMPOSITE = "CompositeImplicitAutograd"
DISPATCH_MODULES = ("torch._compile", "torch._dynamo.eval_frame")
"""Whose frames stand between an operation's caller and a dispatch mode."""


def storage_at(address: int, size: int) -> torch.UntypedStorage:
    return torch._C._construct_storage_from_data_pointer(address, torch.device("cpu"), size)  # type: ignore[return-value]


def is_faking() -> bool:
    """Whether torch is itself tracing with fake tensors, as its compiler and DTensor do."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_composite(op: Op) -> bool:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    registered = torch._C._dispatch_has_kernel(op.name())
    return registered and has_kernel(op.name(), COMPOSITE) and not has_kernel(op.name(), "CPU")


def call_beneath(op: Op, key: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """Run one kernel of `op`, so that a dispatch mode sees the operations inside it."""
    return op._op_dk(getattr(DispatchKey, key), *args, **kwargs)


def written_arguments(op: Op) -> list[tuple[int, str]]:
    arguments = enumerate(op._schema.arguments)
    return [(index, arg.name) for index, arg in arguments if arg.alias_info and arg.alias_info.is_write]


def argument_names(op: Op) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def all_arguments(op: Op, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
    return (*args, *(kwargs.get(each.name, each.default_value) for each in op._schema.arguments[len(args) :]))


def result_count(op: Op) -> int:
    return len(op._schema.returns)


def returns_new_tensors(op: Op) -> bool:
    return any(result.alias_info is None for result in op._schema.returns)


def registered_for(key: str) -> set[str]:
    names = torch._C._dispatch_get_registrations_for_dispatch_key(key)
    return {name.removeprefix("aten::") for name in names if name.startswith("aten::")}


def without_autocast() -> contextlib.AbstractContextManager[None]:
    return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(DispatchKey.AutocastCPU))


def cpu_convolution_backend(*arguments: Any) -> str:
    return torch._C._select_conv_backend(*arguments).name


@functools.cache
def cpu_emulates_bfloat16() -> bool:
    """Whether oneDNN takes bf16 products on a CPU that has no instructions for them."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and not torch.cpu._is_avx512_bf16_supported()


@contextlib.contextmanager
def replaced_kernels(key: str, kernels: Mapping[str, Callable[..., Any] | None]) -> Iterator[None]:
    """Replace aten kernels for a while. None makes an operation pass over `key`."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):
            for name, kernel in kernels.items():
                library.impl(
                    name, torch._disable_dynamo(kernel) if kernel else torch.library.fallthrough_kernel, key
                )
        yield
