"""Runs torch code on hollow tensors, and writes down every allocation that the real run would make.

Small tensors that follow from known values alone are computed for real, so that code which reads a step
count, a schedule or a mask behaves as usual.
"""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch

from orchestrator.kinds import Kind
from orchestrator.patches import Patches
from orchestrator.tracing.hollow import internals, operations, reads, shapes, storages
from orchestrator.tracing.hollow.internals import Op
from orchestrator.tracing.hollow.storages import Contents
from orchestrator.tracing.kernels import leaves
from orchestrator.tracing.operators import Operator
from orchestrator.tracing.trace import Trace
from orchestrator.tracing.tracer import Position, Tracer

aten = torch.ops.aten

_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


Scratch = Callable[[Op, tuple[Any, ...], Any], int]
"""From an operator, its arguments and its results: the bytes that its kernel holds only while it runs."""


class Kernels(Protocol):
    """What a device's kernels allocate besides their results."""

    def add_scratch(self, trace: Trace, op: Op, args: tuple[Any, ...], results: Any) -> None: ...


class _ScratchRule:
    def __init__(self, rule: Scratch | None) -> None:
        self._rule = rule

    def add_scratch(self, trace: Trace, op: Op, args: tuple[Any, ...], results: Any) -> None:
        if self._rule and (size := self._rule(op, args, results)):
            trace.borrow(size, Kind.SCRATCH)


@contextlib.contextmanager
def plain_tracing(scratch: Scratch | None = None) -> Iterator[HollowTracer]:
    """For a device of which nothing is known but `scratch`."""
    tracer = HollowTracer(_ScratchRule(scratch), shapes.Shapes())
    with reads.guarded(lambda: tracer.trace), tracer:
        yield tracer


class HollowTracer(Tracer, internals.DispatchMode):
    supports_higher_order_operators = True
    device = torch.device("cpu")

    def __init__(self, kernels: Kernels, known_shapes: shapes.Shapes) -> None:
        Tracer.__init__(self)
        internals.DispatchMode.__init__(self)
        self.is_training = True
        self._is_paused = False
        self._kernels = kernels
        self._shapes = known_shapes
        self._live: dict[int, tuple[int, weakref.ref[Any]]] = {}
        self._sum: tuple[int, int, int] | None = None

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def position(self) -> Position:
        self._settle_sum()
        return Position(len(self.trace.events), len(self.trace.sizes), len(self.trace.operators))

    def allocation_of(self, tensor: torch.Tensor) -> int | None:
        entry = self._live.get(id(tensor.untyped_storage())) if tensor.layout is torch.strided else None
        return entry[0] if entry else None

    def blank(self, shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        with internals.untraced():
            return self._adopt(storages.tensor(shape, stride, dtype), Contents.UNKNOWN)

    def like(self, tensor: torch.Tensor) -> torch.Tensor:
        if (
            tensor.device.type not in ("cpu", "meta")
            and type(tensor) is torch.Tensor
            and not tensor.is_floating_point()
        ):
            with internals.untraced():
                tensor = tensor.cpu()
        return super().like(tensor)

    def restart(self) -> None:
        """Forget all so far: it happened on the host."""
        notes = self.trace.notes
        self._live.clear()
        Tracer.__init__(self)
        self.trace.notes = notes

    def _stop(self) -> None:
        self._live.clear()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Let operations run for real, and uncounted."""
        outer, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = outer

    def count(self, storage: torch.UntypedStorage) -> None:
        """Record `storage` as allocated now, and as freed when it dies."""
        key = id(storage)
        if key not in self._live:
            allocation = self.trace.allocate(storage.nbytes())
            self._live[key] = allocation, weakref.ref(storage, lambda _: self._release(key))

    @contextlib.contextmanager
    def following_resizes(self) -> Iterator[None]:
        """FSDP frees a gathered weight by shrinking its storage to nothing, which a hollow one only pretends."""

        def size(storage: Any) -> int:
            return getattr(storage, "resized_to", storage.nbytes())

        def resize(storage: Any, new_size: int) -> Any:
            storage.resized_to = new_size
            if entry := self._live.get(id(storage)):
                self._live[id(storage)] = self.trace.allocate(new_size, Kind.PARAMETERS), entry[1]
                self.trace.free(entry[0])
            return storage

        with Patches() as patches:
            patches.replace(torch.UntypedStorage, "size", size)
            patches.replace(torch.UntypedStorage, "resize_", resize)
            yield

    def __torch_dispatch__(
        self, op: Op, types: Any, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._is_paused or internals.is_faking():
            return op(*args, **kwargs)
        if not isinstance(op, Op):
            return self._run_within(op, args, kwargs)
        if any(cls not in _PLAIN_TENSORS for cls in types):
            return NotImplemented
        self._settle_sum()
        facts = operations.facts_of(op)
        if facts.is_composite:
            with self:
                return internals.call_beneath(op, internals.COMPOSITE, args, kwargs)
        if facts.is_view:
            if op is aten.lift_fresh.default and args[0].is_cpu:
                self.count(args[0].untyped_storage())
            self.trace.operators.append(Operator(facts.view, len(self.trace.events), len(self.trace.events)))
            return op(*args, **kwargs)
        inputs, start = leaves((args, tuple(kwargs.values())), torch.Tensor, []), len(self.trace.events)
        if op.namespace == "c10d":
            with self:
                results = internals.call_beneath(op, "CPU", args, kwargs)
        elif operations.is_elsewhere(op, inputs, kwargs):
            return op(*args, **kwargs)
        else:
            results = self._run(op, facts, inputs, args, kwargs)
        self._kernels.add_scratch(self.trace, op, args, results)
        if op.namespace != "c10d":
            kernel = self._shapes.kernel(op, args, kwargs, results)
            used = map(self._allocations, (inputs, facts.targets(args, kwargs), results))
            self.trace.operators.append(Operator(kernel, start, len(self.trace.events), *used))
        return results

    def _allocations(self, value: Any) -> tuple[int, ...]:
        found = map(self.allocation_of, leaves(value, torch.Tensor, []))
        return tuple(allocation for allocation in found if allocation is not None)

    def _run_within(self, op: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        """Of the operators that call others, only those with which compiled code replays dropout."""
        with self:
            if op.name() == "run_and_save_rng_state":
                return torch.get_rng_state(), args[0](*args[1:], **kwargs)
            if op.name() == "run_with_rng_state":
                return args[1](*args[2:], **kwargs)
        raise reads.untraceable(op.name(), "it runs a graph of its own")

    def _run(
        self,
        op: Op,
        facts: operations.Facts,
        inputs: list[torch.Tensor],
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
    ) -> Any:
        contents = max(map(storages.contents, inputs if facts.reads_inputs else ()), default=Contents.KNOWN)
        if facts.is_random:
            contents = max(contents, Contents.SAMPLED)
        if facts.returns_values:
            return reads.read(op.__name__, inputs[0], contents, self.trace, lambda: op(*args, **kwargs))
        if not facts.returns_new_tensors:
            return self._write(op, facts, contents, args, kwargs)
        if op is aten.index.Tensor:
            args = (args[0], reads.as_positions(args[1]))
        elif facts.has_dynamic_shape and "output_size" not in kwargs:
            reads.require_known(op.__name__, contents)
            return self._adopt(op(*args, **kwargs), contents)
        try:
            layouts = self._shapes.results(op, args, kwargs)
        except NotImplementedError as error:
            raise reads.untraceable(
                str(op), "torch cannot tell its result's shape without running it"
            ) from error
        if layouts is shapes.Aliases:
            return op(*args, **kwargs)
        if contents < Contents.UNKNOWN and operations.is_worth_computing(layouts, facts):
            return self._adopt(op(*args, **kwargs), contents)
        results = self._adopt(shapes.build(layouts), Contents.UNKNOWN)
        if op is aten.add.Tensor and internals.in_backward():
            self._watch_sum(args[0], results)
        return results

    def _write(
        self,
        op: Op,
        facts: operations.Facts,
        contents: Contents,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
    ) -> Any:
        """An operation that changes its arguments and makes nothing new."""
        targets = facts.targets(args, kwargs)
        tensors = leaves(targets, torch.Tensor, [])
        if op is aten.resize_.default or (facts.written and facts.written[0][0] and not tensors[0].numel()):
            self._grow(tensors, leaves(self._shapes.results(op, args, kwargs), shapes.Layout, []))
        elif contents < Contents.UNKNOWN:
            op(*args, **kwargs)
        for tensor in tensors:
            storages.mark(tensor, max(contents, storages.contents(tensor)))
        count = internals.result_count(op)
        return None if not count else targets[0] if count == 1 else tuple(targets)

    def _grow(self, tensors: list[torch.Tensor], layouts: list[shapes.Layout]) -> None:
        for tensor, layout in zip(tensors, layouts, strict=True):
            if tensor.shape != layout.shape:
                tensor.set_(self._adopt(shapes.build(layout), Contents.UNKNOWN))

    def _adopt(self, results: Any, contents: Contents) -> Any:
        for tensor in leaves(results, torch.Tensor, []):
            self.count(storages.mark(tensor, contents).untyped_storage())
        return results

    def _release(self, key: int) -> None:
        if entry := self._live.pop(key, None):
            self.trace.free(entry[0])

    def _watch_sum(self, first: torch.Tensor, total: torch.Tensor) -> None:
        """Autograd adds a tensor's gradients in place if it can, but never while a dispatch mode is on."""
        entry = self._live.get(id(first.untyped_storage()))
        if entry and first.stride() == total.stride() and self.trace.sizes[entry[0]] == total.nbytes:
            caller = sys._getframe()
            while caller.f_back and caller.f_globals.get("__name__") in (
                __name__,
                *internals.DISPATCH_MODULES,
            ):
                caller = caller.f_back
            if caller.f_globals.get("__name__", "").startswith("torch.autograd"):
                self._sum = entry[0], id(total.untyped_storage()), len(self.trace.events) - 1

    def _settle_sum(self) -> None:
        """If the sum outlived its first term, the real run would have reused that term's memory."""
        if self._sum:
            (first, key, position), self._sum = self._sum, None
            events = self.trace.events
            if ~first in events[position:] and key in self._live:
                del events[events.index(~first, position)], events[position]
                self._live[key] = first, self._live[key][1]
                last = self.trace.operators.pop()
                self.trace.operators.append(
                    last._replace(stop=last.stop - 1, writes=(first,), results=(first,))
                )
