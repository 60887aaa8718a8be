"""The changes that may make a run fit, each as a user would write it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from orchestrator.spec import CompileSpec, Spec
from orchestrator.tracing.card.properties import Card

_BUCKET_VIEWS = "parallel.gradient_as_bucket_view"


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
    if spec.world_size > 1 and spec.parallel.name != "fsdp" and not spec.parallel.gradient_as_bucket_view:
        yield Remedy({_BUCKET_VIEWS: True}, "Keeps the gradients once, in DDP's buckets.")
    if spec.optimizer.implementation == "foreach" and spec.optimizer.name not in ("none", "algoperf"):
        yield Remedy({"optimizer.implementation": "loop"}, "Updates one tensor at a time.")


def sharding(spec: Spec) -> Iterator[Remedy]:
    if spec.world_size == 1 or spec.optimizer.name == "algoperf":
        return
    if spec.parallel.name == "ddp" and spec.mode == "train" and spec.optimizer.name != "none":
        yield Remedy(
            {"parallel": "zero"}, "Shards the optimizer's state, and broadcasts the weights each step."
        )
    if spec.parallel.name != "fsdp":
        yield Remedy({"parallel": "fsdp"}, "Shards the weights, gradients and state, for more communication.")


def combinations(spec: Spec) -> Iterator[Remedy]:
    """All the cheap settings at once, and then with each sharding. One alone may only move the peak."""
    yield sum(settings(spec), Remedy())
    for each in sharding(spec):
        yield sum(settings(spec.changed(each.changes)), each)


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


def smaller_batch(size: int) -> Remedy:
    return Remedy(
        {"batch_size": size}, "The largest batch that fits. Accumulate gradients to keep yours.", True
    )


def evaluation(size: int) -> Remedy:
    return Remedy({"eval.batch_size": size}, "Evaluates smaller batches. Training is unchanged.")
