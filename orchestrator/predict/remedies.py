"""The changes that may make a run fit, each as a user would write it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from orchestrator.parallel.layout import sharing_of
from orchestrator.spec import CompileSpec, Spec
from orchestrator.tracing.card.properties import Card

_BUCKET_VIEWS = "parallel.gradient_as_bucket_view"
LOSS_CHUNKS = 8


@dataclass(frozen=True)
class Remedy:
    settings: dict[str, Any] = field(default_factory=dict)
    why: str = ""
    changes_numbers: bool = False
    implied: dict[str, Any] = field(default_factory=dict)
    """The keys that a chosen group's file sets, besides its name."""

    @property
    def overrides(self) -> list[str]:
        return [f"{key}={'true' if value is True else value}" for key, value in self.settings.items()]

    @property
    def changes(self) -> dict[str, Any]:
        return self.implied | self.settings

    def __add__(self, other: Remedy) -> Remedy:
        return Remedy(
            self.settings | other.settings,
            f"{self.why} {other.why}".strip(),
            self.changes_numbers or other.changes_numbers,
            self.implied | other.implied,
        )


EAGER = Remedy(
    {"compile": "eager"},
    "Does not compile, so rounding and dropout's masks differ.",
    changes_numbers=True,
    implied={f"compile.{name}": value for name, value in vars(CompileSpec()).items()},
)


def allocator(spec: Spec) -> Iterator[Remedy]:
    if spec.device == "cuda" and not spec.memory.expandable_segments:
        yield Remedy({"memory.expandable_segments": True}, "Lets the allocator reuse its fragments.")


def settings(spec: Spec) -> Iterator[Remedy]:
    """Those that cost next to nothing."""
    yield from allocator(spec)
    if spec.mode != "train":
        return
    has_buckets = spec.data_ranks > 1 and spec.parallel.pipeline == 1 and not sharing_of(spec).shards_weights
    if has_buckets and not spec.parallel.gradient_as_bucket_view:
        yield Remedy({_BUCKET_VIEWS: True}, "Keeps the gradients once, in DDP's buckets.")
    if spec.optimizer.implementation == "foreach" and spec.optimizer.name not in ("none", "algoperf"):
        yield Remedy({"optimizer.implementation": "loop"}, "Updates one tensor at a time.")


def sharding(spec: Spec) -> Iterator[Remedy]:
    if spec.data_ranks == 1 or spec.optimizer.name == "algoperf":
        return
    if not sharing_of(spec).shards_state and spec.mode == "train" and spec.optimizer.name != "none":
        yield Remedy(
            {"parallel": "zero"}, "Shards the optimizer's state, and broadcasts the weights each step."
        )
    if not sharing_of(spec).shards_weights:
        yield Remedy({"parallel": "fsdp"}, "Shards the weights, gradients and state, for more communication.")


def combinations(spec: Spec) -> Iterator[Remedy]:
    """All the cheap settings at once, and then with each sharding. One alone may only move the peak."""
    yield sum(settings(spec), Remedy())
    for each in sharding(spec):
        yield sum(settings(spec.changed(each.changes)), each)


def chunked_loss(spec: Spec) -> Iterator[Remedy]:
    is_ours = (spec.workload.target or "").startswith("orchestrator.")
    if (
        is_ours
        and spec.workload.options.get("loss_chunks", LOSS_CHUNKS) < LOSS_CHUNKS
        and not spec.compile.wrapper
    ):
        yield Remedy(
            {"workload.loss_chunks": LOSS_CHUNKS}, "Computes the head and the loss a few tokens at a time."
        )


def offloads(spec: Spec) -> Iterator[Remedy]:
    """On the CPU they would only move memory out of the meter's sight."""
    if spec.device != "cuda" or spec.mode != "train" or spec.offload != "none" or not _may_be_split(spec):
        return
    if not spec.compile.uses_cuda_graphs:
        yield Remedy({"offload": "activations"}, "Keeps activations in host memory until backward.")
    if spec.optimizer.name != "none" and not spec.optimizer.target:
        yield Remedy({"offload": "optimizer"}, "Keeps the optimizer's state in host memory.")


def layouts(spec: Spec) -> Iterator[Remedy]:
    """On the same ranks, with the same micro-batches. Whether the model can be split shows when it is traced."""
    if not _may_be_split(spec) or spec.optimizer.target:
        return
    parallel, on_node = spec.parallel, spec.launcher.ranks_per_node or 1
    for factor in (2, 4, 8):
        if spec.data_ranks // parallel.replicate % factor:
            return
        slices = {"accumulate": spec.accumulate * factor}
        if on_node % (degree := parallel.tensor * factor) == 0:
            yield Remedy({"parallel.tensor": degree} | slices, f"Splits each layer between {degree} ranks.")
        if not spec.compile.uses_cuda_graphs:
            degree = parallel.pipeline * factor
            yield Remedy({"parallel.pipeline": degree} | slices, f"Splits the layers into {degree} stages.")


def _may_be_split(spec: Spec) -> bool:
    return spec.optimizer.name != "algoperf" and not spec.compile.wrapper


def recomputation(spec: Spec) -> Iterator[Remedy]:
    if spec.mode != "train":
        return
    if spec.recompute.name == "none":
        yield Remedy({"recompute": "cheap"}, "Recomputes normalisation and activations in backward.")
    yield within("auto")


def within(budget: str) -> Remedy:
    return Remedy({"recompute": "optimal", "recompute.budget": budget}, "Recomputes just enough to fit.")


def precisions(spec: Spec) -> Iterator[Remedy]:
    if spec.precision.parameters != "float32":
        return
    has_bf16 = spec.device != "cuda" or Card.of(spec.gpu).is_ampere_or_later
    if spec.precision.autocast is None and (has_bf16 or spec.optimizer.name != "algoperf"):
        name, dtype = ("bf16", "bfloat16") if has_bf16 else ("fp16", "float16")
        yield Remedy({"precision": name}, "Computes in 16 bits.", True, {"precision.autocast": dtype})
    if has_bf16:
        implied = {"precision.autocast": None, "precision.parameters": "bfloat16"}
        yield Remedy(
            {"precision": "bf16_true"}, "Keeps the weights and their state in 16 bits.", True, implied
        )


def accumulation(count: int, batch_effects: set[str]) -> Remedy:
    layers = " and ".join(sorted(batch_effects))
    effect = (
        f"changes the results of {layers}"
        if layers
        else "is the same for a loss that is a mean over examples"
    )
    return Remedy({"accumulate": count}, f"Takes the batch in {count} slices, which {effect}.", bool(layers))


def divisors(number: int) -> list[int]:
    low = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*low, *(number // n for n in low)})


def smaller_batch(size: int) -> Remedy:
    return Remedy(
        {"batch_size": size}, "The largest batch that fits. Accumulate gradients to keep yours.", True
    )


def evaluation(size: int) -> Remedy:
    return Remedy({"eval.batch_size": size}, "Evaluates smaller batches. Training is unchanged.")
