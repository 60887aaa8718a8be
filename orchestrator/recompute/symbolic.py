"""Trace one module's `forward` with torch.fx, and refuse whatever fx would silently change.

Left alone, fx drops a custom backward, `no_grad` and `autocast` blocks, in-place operators and side effects,
and turns a random draw into a constant. A submodule that does any of these stays an ordinary call.
"""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import dis
import functools
import gc
import hashlib
import operator
import pickle
import random
import sys
import traceback
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import fx, nn

from orchestrator.errors import DataDependentError
from orchestrator.patches import Function
from orchestrator.recompute import internals
from orchestrator.recompute.modules import current_forward, has_children
from orchestrator.recompute.plan import Trace

_TRACED = "..."
_ENTRY = "target"


class UntraceableError(Exception):
    def __init__(self, module: nn.Module, reason: str) -> None:
        super().__init__(reason)
        self.module = module


@dataclass(frozen=True)
class Traced:
    """A `forward` as a row of steps. Targets of `call_module` and `get_attr` are paths within the module."""

    arguments: dict[str, str]
    inputs: list[fx.Node]
    steps: list[fx.Node]
    output: fx.Node
    inlined: list[str]
    """The submodules whose code is among the steps."""

    def called(self) -> list[str]:
        return list(dict.fromkeys(str(step.target) for step in self.steps if step.op == "call_module"))

    def digest(self) -> str:
        """Equal for traces with the same steps, whatever their constants."""
        names = (getattr(step.target, "__name__", str(step.target)) for step in self.steps)
        return hashlib.sha256(" ".join(names).encode()).hexdigest()[:16]

    def record(self, name: str, module: nn.Module) -> Trace:
        calls = tuple(path for path in self.called() if not is_layer(module.get_submodule(path)))
        return Trace(name, self.arguments, calls, self.digest())


def describe_call(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, str]:
    """The arguments that a trace takes as fixed: those that code tests with `is` or `if`."""
    named = {str(index): value for index, value in enumerate(args)} | dict(kwargs)
    return {key: repr(v) if v is None or isinstance(v, (bool, str)) else _TRACED for key, v in named.items()}


def traced_values(
    arguments: Mapping[str, str], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> list[Any]:
    keys = [key for key, value in arguments.items() if value == _TRACED]
    return [args[int(key)] if key.isdigit() else kwargs[key] for key in keys]


def is_layer(module: nn.Module) -> bool:
    """Whether a module is one step of its caller: one of torch's own, or one without submodules."""
    if type(module).forward is nn.Sequential.forward:
        return False
    return type(module).__module__.startswith(("torch.nn", "torch.ao.nn")) or not has_children(module)


def trace(
    module: nn.Module,
    arguments: dict[str, str],
    calls: Collection[nn.Module],
    forward: Function | None = None,
) -> Traced:
    """Trace through all submodules but layers and `calls`. An error names the innermost module at fault."""
    tracer = _Tracer(module, calls, forward or current_forward(module))
    with _collection_paused():
        try:
            with _NoOperators(tracer):
                nodes = list(tracer.trace(_Entry(module, arguments)).nodes)
        except UntraceableError:
            raise
        except Exception as error:
            raise tracer.refuse(describe_error(error)) from error
        tracer.check_side_effects()
    for node in nodes:
        if node.op in ("call_module", "get_attr"):
            node.target = _from_module(str(node.target))
    steps = [node for node in nodes if node.op.startswith("call_")]
    count = list(arguments.values()).count(_TRACED)
    return Traced(arguments, steps[:count], steps[count:], nodes[-1], list(filter(None, tracer.inlined)))


def describe_error(error: BaseException) -> str:
    """Its first line, and the line of the model's own code that led to it."""
    libraries = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]), "<")
    frames = [
        each for each in traceback.extract_tb(error.__traceback__) if not each.filename.startswith(libraries)
    ]
    text = f"{type(error).__name__}: {error}".splitlines()[0][:160].rstrip(".: ")
    if isinstance(error, DataDependentError):
        text = "it reads a tensor's values"
    elif isinstance(error, fx.proxy.TraceError):
        text = f"it {'loops over' if 'iterated' in text else 'branches on'} a tensor or its shape"
    return f"{text}, at {Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else text


def _from_module(path: str) -> str:
    return path.removeprefix(_ENTRY).removeprefix(".")


@contextlib.contextmanager
def _collection_paused() -> Iterator[None]:
    """Keep all that a trace makes in the youngest generation, which is quick to collect."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Entry(nn.Module):
    """Calls the module as its real caller does, whatever the signature of its `forward`."""

    def __init__(self, target: nn.Module, arguments: dict[str, str]) -> None:
        super().__init__()
        self.target = target
        self.arguments = arguments

    def forward(self, values: Any) -> Any:
        traced = (values[index] for index in range(len(self.arguments)))
        named = {
            key: next(traced) if v == _TRACED else ast.literal_eval(v) for key, v in self.arguments.items()
        }
        args = [named.pop(key) for key in list(named) if key.isdigit()]
        return self.target(*args, **named)


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def __init__(self, module: nn.Module, calls: Collection[nn.Module], forward: Function) -> None:
        super().__init__()
        self.stack = [module]
        self.inlined: dict[str, None] = {}
        self._calls, self._forward = calls, forward
        self._modes = _modes()
        self._random_state = _random_state()
        self._results: list[tuple[weakref.ref[fx.Proxy], nn.Module]] = []

    def refuse(self, reason: str) -> UntraceableError:
        return UntraceableError(self.stack[-1], reason)

    def call_module(
        self, m: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        path = self.path_of_module(m)
        if m is not self.stack[0] and (m in self._calls or is_layer(m)):
            return self.create_proxy("call_module", path, args, kwargs)
        self._check()
        self.stack.append(m)
        self.inlined[_from_module(path)] = None
        result = self._forward(m, *args, **kwargs) if m is self.stack[0] else m.forward(*args, **kwargs)
        self._check()
        self.stack.pop()
        return result

    def create_node(self, kind: str, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        self._check_modes()
        if kind == "get_attr" and not target.startswith(_ENTRY):
            raise self.refuse("it uses a tensor that is not its own")
        return super().create_node(kind, target, *args, **kwargs)

    def create_arg(self, a: Any) -> Any:
        if isinstance(a, dict) and type(a) is not dict:  # fx would make a plain dict of it
            items = self.create_arg(dict(a))
            if dataclasses.is_dataclass(a):
                return self.create_node("call_function", type(a), (), items)
            return self.create_node("call_function", type(a), (items,), {})
        return super().create_arg(a)

    def proxy(self, node: fx.Node) -> fx.Proxy:
        proxy = _Proxy(node, self)
        if node.op.startswith("call_"):
            self._results.append((weakref.ref(proxy), self.stack[-1]))
        return proxy

    def check_side_effects(self) -> None:
        gc.collect(0)
        for result, module in self._results:
            if result() is not None:
                raise UntraceableError(module, "it stores a tensor outside its result")

    def _check(self) -> None:
        self._check_modes()
        if _random_state() != self._random_state:
            raise self.refuse("it draws from Python's or NumPy's random numbers")

    def _check_modes(self) -> None:
        node_number, *modes = _modes()
        if node_number != self._modes[0]:
            raise self.refuse("it calls a custom autograd function")
        if modes != self._modes[1:]:
            raise self.refuse("it switches gradients or autocast on or off")


def _modes() -> list[int]:
    torch.autocast_increment_nesting()
    autocast_depth = torch.autocast_decrement_nesting()
    return [internals.next_node_number(), torch.is_grad_enabled(), autocast_depth]


def _random_state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


class _NoOperators(internals.DispatchMode):
    """An operator that runs while tracing has no traced input, and its result would become a constant."""

    def __init__(self, tracer: _Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_dispatch__(self, op: internals.Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace == "prim":
            return op(*args, **kwargs or {})
        name = op.overloadpacket.__name__.replace("lift_fresh", "tensor")
        raise self._tracer.refuse(f"it calls {name} on constants alone")


def in_place(name: str, left: Any, right: Any) -> Any:
    return getattr(operator, name)(left, right)


def expect(condition: Any, place: str) -> None:
    assert condition, f"the assertion at {place} failed"


def _trace_in_place(left: fx.Proxy, name: str, right: Any) -> fx.Proxy:
    return left.tracer.create_proxy("call_function", in_place, (name, left, right), {}, name=name)


class _Proxy(fx.Proxy):
    """Keeps `out += x` in place, where fx would make it `out = out + x`, and makes a step of an `assert`."""

    def __bool__(self) -> bool:
        caller = sys._getframe(1)
        ahead = (each for each in dis.get_instructions(caller.f_code) if each.offset >= caller.f_lasti)
        jump, after, *_ = (each for each in ahead if each.opname not in ("TO_BOOL", "NOT_TAKEN"))
        raises = after.opname == "LOAD_ASSERTION_ERROR" or after.argval is AssertionError
        if not (jump.opname.endswith("IF_TRUE") and raises):
            return self.tracer.to_bool(self)
        place = f"{caller.f_code.co_filename}:{caller.f_lineno}"
        self.tracer.create_proxy("call_function", expect, (self, place), {})
        return True

    def __setitem__(self, key: Any, value: Any) -> None:
        self.tracer.create_proxy("call_function", operator.setitem, (self, key, value), {})

    __iadd__ = functools.partialmethod(_trace_in_place, "iadd")
    __isub__ = functools.partialmethod(_trace_in_place, "isub")
    __imul__ = functools.partialmethod(_trace_in_place, "imul")
    __itruediv__ = functools.partialmethod(_trace_in_place, "itruediv")
    __iand__ = functools.partialmethod(_trace_in_place, "iand")
    __ior__ = functools.partialmethod(_trace_in_place, "ior")
