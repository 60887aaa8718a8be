"""A script's command line, with `${batch_size}` and the spec's other keys filled in."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from orchestrator import schema
from orchestrator.spec import Spec

BATCH_KEYS = frozenset({"batch_size", "batch_per_rank"})
REFERENCE = re.compile(r"\$\{([\w.]+)\}")

# The keys of version 0.1 always stand for our values. A later one would take over a reference that scripts
# have resolved themselves until then, so it counts only once it is set.
_RELEASED = {
    "workload": "name target settings image_size num_classes seq_len",
    "data": "name path workers encoding",
    "optimizer": "name lr weight_decay momentum betas eps schedule warmup clip implementation submission_path "
    "tuning_search_space trial",
    "compile": "name backend mode dynamic fullgraph cold activation_memory_budget wrapper",
    "precision": "name parameters autocast tf32",
    "parallel": "name bucket_cap_mb gradient_as_bucket_view find_unused_parameters",
    "recompute": "name budget cost",
    "launcher": "name target settings nodes ranks_per_node gpus_per_node python wrap max_restarts",
    "gpu": "name memory capability multiprocessors l2_cache context",
    "memory": "limit detail expandable_segments",
    "eval": "every batch_size batches",
    "checkpoint": "every dir keep",
    "wandb": "mode project entity",
    "": "batch_size accumulate steps mode seed device baseline baseline_steps check_plan on_oom max_recoveries "
    "hang_timeout out script",
}


@functools.cache
def added_keys() -> dict[str, Any]:
    """The keys that came after version 0.1, with their defaults."""
    released = {f"{section}.{key}".lstrip(".") for section, keys in _RELEASED.items() for key in keys.split()}
    return {key: value for key, value in schema.flatten(schema.dump(Spec())).items() if key not in released}


def values_of(spec: Spec) -> dict[str, Any]:
    """What an argument may refer to. A group, as in `${precision}`, stands for its name."""
    values = schema.flatten(schema.dump(spec))
    del values["script"]
    groups = {key.removesuffix(".name"): value for key, value in values.items() if key.endswith(".name")}
    return values | groups | {"batch_per_rank": spec.batch_per_rank, "world_size": spec.world_size}


def references(spec: Spec) -> set[str]:
    return {name for argument in spec.script for name in REFERENCE.findall(argument)}


def batch_unit(spec: Spec) -> int:
    """The step between the batch sizes that there can be."""
    if spec.script and "batch_per_rank" not in references(spec):
        return 1
    return spec.data_ranks * spec.accumulate


def command_line(spec: Spec) -> list[str]:
    """Any other `${...}` is the script's own text, as for a script that uses Hydra."""
    return filled(spec.script, _substituted(spec))


def filled(words: Sequence[str], values: Mapping[str, Any]) -> list[str]:
    return [REFERENCE.sub(lambda match: str(values.get(match[1], match[0])), word) for word in words]


def namesakes(spec: Spec, is_the_apps: Callable[[str], bool]) -> Iterator[str]:
    """A warning for each reference that we fill in, though a Hydra app has a key of that name."""
    values = _substituted(spec)
    # In `seed=${seed}` it can only be ours.
    meant = {
        name
        for word in spec.script
        for name in REFERENCE.findall(word)
        if not word.lstrip("+").startswith(f"{name}=")
    }
    for name in sorted(meant & values.keys()):
        if is_the_apps(name):
            yield (
                f"in the script's arguments, ${{{name}}} is orchestrator's {name}={values[name]}, though the "
                f"app has that key too; for the app's, write {_escape(name)}"
            )


def leave_to_hydra(word: str, config: Mapping[str, Any]) -> str:
    """An app's own override, in which a reference to one of its keys stays the app's."""
    ours = values_of(Spec())
    return REFERENCE.sub(
        lambda match: _escape(match[1]) if match[1] in ours and has_key(config, match[1]) else match[0], word
    )


def has_key(config: Any, name: str) -> bool:
    first, _, rest = name.partition(".")
    return isinstance(config, Mapping) and first in config and (not rest or has_key(config[first], rest))


def _escape(name: str) -> str:
    return f"${{oc.select:{name}}}"


def _substituted(spec: Spec) -> dict[str, Any]:
    added = added_keys()
    return {key: value for key, value in values_of(spec).items() if key not in added or value != added[key]}
