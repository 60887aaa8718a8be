"""Activations or optimizer state that wait in host memory. All arithmetic stays on the device, and is unchanged."""

from __future__ import annotations

import collections
import contextlib
import functools
import mmap
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.parallel.pieces import local
from orchestrator.units import KIB, MIB

_LEAST_BYTES = 64 * KIB
_COPIES_IN_FLIGHT = 2
_BUCKET_BYTES, _LEAST_BUCKETS = 256 * MIB, 16


def host_tensor(shape: Any, dtype: torch.dtype, is_pinned: bool) -> Tensor:
    """Without pinning it lies outside torch's allocator, so that a CPU run does not count it as its device's."""
    count = torch.Size(shape).numel()
    if is_pinned or not count:
        return torch.empty(shape, dtype=dtype, pin_memory=is_pinned)
    return torch.frombuffer(mmap.mmap(-1, count * dtype.itemsize, mmap.MAP_PRIVATE), dtype=dtype).view(shape)


class _Copier:
    """Copies on a second stream. It holds their tensors until the first stream has waited, so peaks never vary."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._running = collections.deque[tuple[Any, Tensor]]()

    def start(self, target: Tensor, source: Tensor) -> Any:
        """Gives the event for `wait`."""
        if not self._stream:
            target.copy_(source)
            return None
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            target.copy_(source, non_blocking=True)
        return self._stream.record_event()

    def wait(self, event: Any) -> None:
        if event:
            torch.cuda.current_stream().wait_event(event)

    def store(self, source: Tensor, target: Tensor | None = None) -> Tensor:
        if target is None:
            target = host_tensor(source.shape, source.dtype, bool(self._stream))
        if event := self.start(target, source):
            self._running.append((event, source))
        return target

    def settle(self, left: int = 0) -> None:
        while len(self._running) > left:
            self.wait(self._running.popleft()[0])


class _Stored:
    """The memory of a saved tensor, which its views share."""

    def __init__(self, memory: Tensor, copier: _Copier, earlier: _Stored | None) -> None:
        self._host, self._copier, self._device = copier.store(memory), copier, memory.device
        self._earlier = earlier and weakref.ref(earlier)
        self._fetched: Tensor | None = None
        self._event = None

    def take(self) -> Tensor:
        memory = self._fetch()
        # Backward goes the other way, so the one before is wanted next.
        if earlier := self._earlier and self._earlier():
            earlier._fetch()
        self._copier.wait(self._event)
        return memory

    def _fetch(self) -> Tensor:
        if self._fetched is None:
            self._fetched = torch.empty_like(self._host, device=self._device, pin_memory=False)
            self._event = self._copier.start(self._fetched, self._host)
        return self._fetched

    def __del__(self) -> None:
        self._copier.wait(getattr(self, "_event", None))  # it may have been fetched and never used


class Activations:
    def __init__(self, device: torch.device) -> None:
        self._device, self._copier = device, _Copier(device)
        self._known = weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[int, _Stored]]()
        self._latest: _Stored | None = None

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        with torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack):
            yield
        self._copier.settle()
        self._known.clear()
        self._latest = None

    def _pack(self, tensor: Tensor) -> Any:
        is_plain = type(tensor) is Tensor and tensor.layout is torch.strided and tensor.device == self._device
        if not is_plain or tensor.nbytes < _LEAST_BYTES or isinstance(tensor._base, nn.Parameter):
            return tensor.detach() if is_plain else tensor
        storage = tensor.untyped_storage()
        version, stored = self._known.get(storage, (None, None))
        if stored is None or version != tensor._version:
            memory = tensor.detach().as_strided((storage.nbytes() // tensor.itemsize,), (1,), 0)
            stored = self._latest = _Stored(memory, self._copier, self._latest)
            self._known[storage] = tensor._version, stored
            self._copier.settle(_COPIES_IN_FLIGHT)
        return stored, tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()

    def _unpack(self, saved: Any) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        stored, dtype, *geometry = saved
        tensor: Tensor = stored.take().view(dtype).as_strided(*geometry)
        return tensor


@functools.cache
def with_state_on_host(cls: Any) -> type[torch.optim.Optimizer]:
    """The same optimizer, which steps through its parameters in buckets and has only their state on the device."""

    class Offloaded(cls):
        keeps_state_on_host = True
        param_groups: list[dict[str, Any]]

        @functools.cached_property
        def _copier(self) -> _Copier:
            return _Copier(self.param_groups[0]["params"][0].device)

        @torch.no_grad()
        def step(self, closure: None = None) -> None:
            groups = self.param_groups
            try:
                for group in groups:
                    for bucket in _buckets([each for each in group["params"] if each.grad is not None]):
                        self.param_groups = [group | {"params": bucket}]
                        self._step_bucket(bucket)
            finally:
                self.param_groups = groups
            if "_copier" in vars(self):
                self._copier.settle()

        def _step_bucket(self, bucket: list[nn.Parameter]) -> None:
            homes = {
                (each, slot): value for each in bucket for slot, value in _like_it(each, self.state[each])
            }
            for (parameter, slot), home in homes.items():
                self.state[parameter][slot] = torch.empty_like(parameter, dtype=home.dtype)
                local(self.state[parameter][slot]).copy_(home, non_blocking=True)
            self._copier.settle()  # the bucket before went out as this one came in
            super().step()
            for parameter in bucket:
                for slot, value in _like_it(parameter, self.state[parameter]):
                    self.state[parameter][slot] = self._copier.store(
                        local(value), homes.get((parameter, slot))
                    )

    Offloaded.__name__ = cls.__name__
    return Offloaded


def _like_it(parameter: nn.Parameter, state: dict[str, Any]) -> list[tuple[str, Tensor]]:
    """The state that has a number for each of the parameter's."""
    shape = local(parameter).shape
    return [
        (slot, each)
        for slot, each in state.items()
        if isinstance(each, Tensor) and shape and local(each).shape == shape
    ]


def _buckets(parameters: list[nn.Parameter]) -> Iterator[list[nn.Parameter]]:
    sizes = [local(each).nbytes for each in parameters]
    most, bucket, filled = min(_BUCKET_BYTES, sum(sizes) // _LEAST_BUCKETS), list[nn.Parameter](), 0
    for parameter, size in zip(parameters, sizes, strict=True):
        if bucket and filled + size > most:
            yield bucket
            bucket, filled = [], 0
        bucket.append(parameter)
        filled += size
    if bucket:
        yield bucket
