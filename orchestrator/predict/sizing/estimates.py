"""Rough figures for layouts that have not been traced. They only decide which are worth a trace."""

from __future__ import annotations

import collections
from typing import NamedTuple

from orchestrator.kinds import Kind
from orchestrator.predict.sizing.choices import Choice
from orchestrator.predict.timing import link_seconds
from orchestrator.spec import Spec
from orchestrator.tracing.card.properties import Card
from orchestrator.tracing.operators import Collective
from orchestrator.tracing.roofline import SEGMENT_SECONDS, Roofline, launch_seconds
from orchestrator.tracing.trace import Trace

_STATE = (Kind.PARAMETERS, Kind.GRADIENTS, Kind.OPTIMIZER)
# The share of the activations that stays, and of the forward pass that runs again.
_RECOMPUTED = {"none": (1.0, 0.0), "cheap": (0.6, 0.2), "blocks": (0.0, 1.0), "optimal": (0.0, 0.6)}
_TENSOR_COLLECTIVES = 8  # in a block's forward and backward
_SPLIT_LAUNCHES = 1.3


class Estimate(NamedTuple):
    device_bytes: float
    host_bytes: float
    seconds: float


class Profile(NamedTuple):
    """A step of the whole model on one card, with one micro-batch."""

    weights: float
    gradients: float
    state: float
    update: float
    """The optimizer's temporaries."""
    body: float
    """What forward keeps, but for its output."""
    head: float
    """The output, and what the loss and backward add to it."""
    hidden: float
    """The usual activation."""
    forward: float
    backward: float
    optimizer: float
    """These three are the card's seconds, and the next two the host's."""
    launches: float
    optimizer_launches: float

    @classmethod
    def of(cls, trace: Trace, roofline: Roofline) -> Profile:
        live: dict[int, int] = {}
        most, held, passing = collections.Counter[object](), collections.Counter[object](), 0
        saved = [0]
        for span, events in trace.by_span():
            for event in events:
                index, sign = (event, 1) if event >= 0 else (~event, -1)
                size, kind = trace.sizes[index], trace.kinds[index]
                if kind in _STATE:
                    held[kind] += sign * size
                    most[kind] = max(most[kind], held[kind])
                    continue
                passing += sign * size
                live[index] = size * (sign > 0)
                most[span.phase] = max(most[span.phase], passing * (span.step == trace.steps))
            if span.phase == "forward" and span.step == trace.steps:
                saved = [size for size in live.values() if size] or [0]
        card, host = collections.defaultdict[str, float](float), collections.defaultdict[str, float](float)
        for span, operators in trace.operators_by_span():
            for operator in operators if span.step == trace.steps else ():
                card[span.phase] += roofline.seconds(operator.kernel)
                host[span.phase] += launch_seconds(operator.kernel)
        body, passes = sum(saved) - max(saved), ("forward", "loss", "backward")
        large = collections.Counter(size for size in saved if size * len(saved) * 10 > body)
        return cls(
            *(most[Kind.PARAMETERS], most[Kind.GRADIENTS], most[Kind.OPTIMIZER], most["optimizer"]),
            *(
                body,
                max(most[phase] for phase in passes) - body,
                max(large, key=large.__getitem__, default=0),
            ),
            *(card["forward"], card["loss"] + card["backward"], card["optimizer"]),
            *(sum(host[phase] for phase in passes), host["optimizer"]),
        )


class Estimator:
    """From two traces of one card, at micro-batches of `size` and of twice that."""

    def __init__(self, spec: Spec, size: int, traces: tuple[Trace, Trace]) -> None:
        self._card, self._size, self._blocks = Card.of(spec.gpu), size, max(1, traces[0].blocks)
        self._profiles = [Profile.of(trace, Roofline.of(spec)) for trace in traces]

    def estimate(self, spec: Spec, choice: Choice) -> Estimate:
        """The spec gives the ranks and the batch."""
        data_ranks = spec.world_size // (choice.tensor * choice.pipeline)
        share = spec.batch_size / data_ranks / choice.accumulate / self._size - 1
        whole = Profile(
            *(max(0.0, low + (high - low) * share) for low, high in zip(*self._profiles, strict=True))
        )
        device, host = self._bytes(spec, choice, whole, data_ranks)
        return Estimate(device, host, self._seconds(spec, choice, whole, data_ranks, host))

    def _bytes(self, spec: Spec, choice: Choice, whole: Profile, data_ranks: int) -> tuple[float, float]:
        split, shards = choice.tensor * choice.pipeline, data_ranks // choice.replicate
        of_state = split * (1 if choice.sharing == "ddp" else shards)
        of_weights = of_state if choice.sharing == "fsdp" else split
        state, update, host = whole.state / of_state, whole.update / of_state, 0.0
        in_flight = min(choice.pipeline, choice.accumulate)
        body, block = whole.body * in_flight / split, whole.body / self._blocks / choice.tensor
        inputs = whole.hidden * self._blocks * in_flight / split
        kept = min(body, body * _RECOMPUTED[choice.recompute][0] + inputs + block)
        if choice.offload == "activations":
            host, kept = kept, min(kept, 2 * block)
        elif choice.offload == "optimizer":
            host, state, update = state, 0.0, min(state + update, 2**30, (state + update) / 8)
        passing = kept + whole.head / choice.tensor / choice.loss_chunks
        if choice.sharing == "fsdp":  # some blocks are whole, with their gradients
            passing += 3 * (whole.weights + whole.gradients) / (self._blocks + 2) / choice.tensor
        gradients = whole.gradients / of_weights
        stay = choice.accumulate > 1 or (data_ranks > 1 and choice.sharing != "fsdp")
        peak = max(passing + gradients * stay, gradients + update)
        return whole.weights / of_weights + state + peak, host

    def _seconds(
        self, spec: Spec, choice: Choice, whole: Profile, data_ranks: int, offloaded: float
    ) -> float:
        tensor, pipeline, slices = choice.tensor, choice.pipeline, choice.accumulate
        split, shards, again = (
            tensor * pipeline,
            data_ranks // choice.replicate,
            _RECOMPUTED[choice.recompute][1],
        )

        def link(name: str, size: float, count: int, stride: int) -> float:
            ranks = tuple(range(0, count * stride, stride))
            return link_seconds(Collective(name, int(size), ranks, 0), spec, self._card)

        card = (whole.forward * (1 + again + 0.05 * (choice.loss_chunks > 1)) + whole.backward) / split
        card += link("all_gather", whole.hidden, tensor, 1) * _TENSOR_COLLECTIVES * self._blocks / pipeline
        host = whole.launches * (1 + again / 3) + bool(again) * self._blocks * SEGMENT_SECONDS
        host *= _SPLIT_LAUNCHES ** ((tensor > 1) + (choice.sharing == "fsdp")) / pipeline
        copies = 2 * offloaded / self._card.host_bandwidth
        card += copies / min(pipeline, slices) * (choice.offload == "activations")
        update = whole.optimizer / split / (1 if choice.sharing == "ddp" else shards)
        update = max(update + copies * (choice.offload == "optimizer"), whole.optimizer_launches / pipeline)
        weights, gradients = whole.weights / split, whole.gradients / split
        if choice.sharing == "fsdp":
            across = link("all_reduce", gradients / shards, choice.replicate, shards * tensor)
            card = max(card, link("all_gather", 2 * weights + gradients, shards, tensor) + across)
        else:
            hidden_by_backward = whole.backward / split * (pipeline == 1)
            update += max(0.0, link("all_reduce", gradients, data_ranks, tensor) - hidden_by_backward)
            update += link("broadcast", weights, shards, tensor) * (choice.sharing == "zero")
        return max(card, host) * (slices + pipeline - 1) + update


def for_script(_: Spec, choice: Choice) -> Estimate:
    """What a script does with a key is not known. So the fewer it is asked for, the sooner a layout is tried."""
    asked = choice.distance(Choice()) + (choice.accumulate * choice.tensor * choice.pipeline).bit_length() / 8
    return Estimate(0.0, 0.0, 1 + asked / 16)
