"""A script's command line, with `${batch_size}` and the spec's other keys filled in."""

from __future__ import annotations

import re
from typing import Any

from orchestrator import schema
from orchestrator.spec import Spec

BATCH_KEYS = frozenset({"batch_size", "batch_per_rank"})

_REFERENCE = re.compile(r"\$\{([\w.]+)\}")


def values_of(spec: Spec) -> dict[str, Any]:
    """What an argument may refer to. A group, as in `${precision}`, stands for its name."""
    values = schema.flatten(schema.dump(spec))
    del values["script"]
    groups = {key.removesuffix(".name"): value for key, value in values.items() if key.endswith(".name")}
    return values | groups | {"batch_per_rank": spec.batch_per_rank, "world_size": spec.world_size}


def references(spec: Spec) -> set[str]:
    return {name for argument in spec.script for name in _REFERENCE.findall(argument)}


def batch_unit(spec: Spec) -> int:
    """The step between the batch sizes that there can be."""
    if spec.script and "batch_per_rank" not in references(spec):
        return 1
    return spec.world_size * spec.accumulate


def command_line(spec: Spec) -> list[str]:
    """Any other `${...}` is the script's own text, as for a script that uses Hydra."""
    values = values_of(spec)
    return [
        _REFERENCE.sub(lambda match: str(values.get(match[1], match[0])), argument)
        for argument in spec.script
    ]
