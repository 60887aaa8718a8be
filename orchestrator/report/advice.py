"""What a script that does not fit can do about it, in its own terms and none of our keys."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from orchestrator.jobs import job_of
from orchestrator.predict.plan import Plan
from orchestrator.units import format_bytes

_ACTIVATIONS = (
    "the batch, temporaries and activations",
    "take a smaller batch and accumulate gradients, or recompute blocks with torch.utils.checkpoint",
)
_STATE = (
    "weights, gradients and optimizer state",
    "shard them with FSDP over more cards, or train fewer weights",
)
_BY_KIND = {
    **dict.fromkeys(("activations", "temporaries", "batch"), _ACTIVATIONS),
    **dict.fromkeys(("parameters", "gradients", "optimizer state"), _STATE),
    "optimizer temporaries": ("the optimizer's temporaries", "pass fused=True or foreach=False to it"),
    "communication": (
        "buffers for communication",
        "give DDP gradient_as_bucket_view=True, or shard smaller modules",
    ),
    "other": ("tensors made before the first step", "keep data and unused models on the host"),
}
_LEAST_SHARE = 0.15


def script_advice(plan: Plan) -> Iterator[str]:
    if job_of(plan.config).uses_our_loop or plan.verdict not in ("oom", "tight"):
        return
    holders = Counter[tuple[str, str]]()
    for kind, size in plan.kinds.items():
        holders[_BY_KIND.get(kind, _ACTIVATIONS)] += size
    for (what, remedy), size in holders.most_common():
        if size >= _LEAST_SHARE * holders.total():
            yield f"At the peak, {what} hold {format_bytes(size)}: {remedy}."
