"""What memory is for. Predictions tell all of these kinds apart, and measurements the broad ones."""

from collections.abc import Mapping
from enum import StrEnum


class Kind(StrEnum):
    PARAMETERS = "parameters"
    GRADIENTS = "gradients"
    OPTIMIZER = "optimizer state"
    COMMUNICATION = "communication"
    BATCH = "batch"
    ACTIVATIONS = "activations"
    TEMPORARIES = "temporaries"
    UPDATE = "optimizer temporaries"
    SCRATCH = "kernel scratch"
    CUDNN = "cuDNN workspace"
    CUBLAS = "cuBLAS workspace"
    AUTOTUNING = "autotuning"
    OTHER = "other"


KINDS = {
    "parameters": "parameters",
    "gradients": "gradients",
    "optimizer": "optimizer state",
    "activations": "saved activations",
    "communication": "communication buffers",
    "other": "other",
}
"""The broad kinds, by their keys in a result and a plan, with their names for people."""

_BROAD = {
    Kind.PARAMETERS: "parameters",
    Kind.GRADIENTS: "gradients",
    Kind.OPTIMIZER: "optimizer",
    Kind.ACTIVATIONS: "activations",
    Kind.COMMUNICATION: "communication",
}


def broad_kinds(sizes: Mapping[Kind, int], total: int) -> dict[str, int]:
    """These sizes under the keys of `KINDS`, with the rest of `total` as `other`."""
    named = {key: sizes.get(kind, 0) for kind, key in _BROAD.items()}
    return named | {"other": total - sum(named.values())}
