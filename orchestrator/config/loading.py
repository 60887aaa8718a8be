"""From a command line to checked specs. All faults of all cells are reported at once."""

from __future__ import annotations

import dataclasses
import os
from typing import Any, Literal

from orchestrator import schema, secrets, withheld
from orchestrator.config import algoperf, checks, hardware
from orchestrator.config.cell import Cell, Invocation
from orchestrator.config.composing import Composed, compose_all, compose_onto
from orchestrator.errors import ConfigError, Fault
from orchestrator.script import arguments
from orchestrator.spec import Spec

Purpose = Literal["run", "plan", "size", "fit"]

_PATHS = ("data.path", "optimizer.submission_path", "optimizer.tuning_search_space", "checkpoint.dir", "out")
_MOST_FAULTS = 40


def load_cells(invocation: Invocation, purpose: Purpose = "run") -> tuple[list[Cell], bool]:
    """The cells, and whether they are a sweep."""
    faults: list[str] = []
    composed, is_sweep = compose_all(invocation, faults)
    specs = [_spec(each, invocation.script, purpose, faults) for each in composed]
    return _cells(composed, specs, faults), is_sweep


def load_changes(saved: Spec, invocation: Invocation) -> Cell:
    """A run's spec with further overrides, or other arguments. It is checked as a new one is."""
    faults: list[str] = []
    composed = compose_onto(schema.dump(saved), invocation, faults)
    spec = _spec(composed, invocation.script, "run", faults)
    # Such as a workload's file that has gone since: the run has its own copy.
    earlier: list[str] = []
    _spec(Composed(schema.dump(saved), (), frozenset(), True), (), "run", earlier)
    return _cells([composed], [spec], [fault for fault in faults if fault not in earlier])[0]


def _cells(composed: list[Composed], specs: list[Spec], faults: list[str]) -> list[Cell]:
    for each, spec in zip(composed, specs, strict=True):
        # From here on the masker knows them, also where a key of the user's own passed one on.
        own = {
            key: value
            for key, value in each.config.items()
            if key not in schema.describe(Spec)[1] or key in arguments.added_keys()
        }
        secrets.mask(own, withheld.withhold)
        if faults:
            withheld.conceal(spec)
    if faults:
        distinct = [secrets.redact(fault) for fault in dict.fromkeys(faults)]
        more = [f"and {len(distinct) - _MOST_FAULTS} more"] * (len(distinct) > _MOST_FAULTS)
        raise ConfigError([*distinct[:_MOST_FAULTS], *more])
    return [
        Cell(withheld.conceal(spec), secrets.mask_overrides(each.overrides))
        for each, spec in zip(composed, specs, strict=True)
    ]


def _spec(composed: Composed, script: tuple[str, ...], purpose: Purpose, faults: list[str]) -> Spec:
    found: list[Fault] = []
    given = {line.lstrip("+~").partition("=")[0] for line in composed.overrides}
    config = _with_script(composed, script)
    given = {key for key in given if key.partition(".")[0] in config}
    given -= set(arguments.REFERENCE.findall(" ".join(script))) & arguments.added_keys().keys()
    spec = schema.load_leniently(Spec, config, "", found)
    flat = schema.flatten(schema.dump(spec))
    spec = spec.changed(
        {key: os.path.expanduser(flat[key]) for key in _PATHS if (flat[key] or "").startswith("~")}
    )
    found += checks.plugin_faults(spec)
    found += algoperf.faults(spec)
    if not found and spec.optimizer.name == "algoperf" and not composed.batch_is_given:
        spec = dataclasses.replace(spec, batch_size=algoperf.submission_batch_size(spec))
    # A key that is faulty already stands at its default here, which may not suit the other keys.
    faulty = {fault.key for fault in found}
    if "launcher.target" not in faulty:
        resolved = hardware.resolve(spec, planning := purpose in ("plan", "size"))
        found += hardware.faults(spec, resolved, planning)
        spec = resolved
    found += (fault for fault in checks.faults(spec, purpose, given) if fault.key not in faulty)
    faults += map(str, found)
    return spec


def _with_script(composed: Composed, script: tuple[str, ...]) -> dict[str, Any]:
    """Add the script. A top-level key of the user's own is allowed as something to interpolate."""
    config, added = dict(composed.config), arguments.added_keys()
    in_script = {name.partition(".")[0] for word in script for name in arguments.REFERENCE.findall(word)}
    signs = {line.lstrip("+").partition("=")[0]: line.startswith("+") for line in composed.overrides}
    own = {
        key: value
        for key, value in config.items()
        if key in in_script | composed.variables
        and (key not in schema.describe(Spec)[1] or _was_the_users(key, value, signs, key in in_script))
    }
    # At its default, nothing else would show that the user has set it.
    said = {
        key: value
        for key, value in schema.flatten(config).items()
        if key in signs and key in added and value == added[key]
    }
    if script:
        config["script"] = arguments.filled(script, said | schema.flatten(own))
    is_label = isinstance(own.get("name"), str)
    return {key: value for key, value in config.items() if key not in own or (key == "name" and is_label)}


def _was_the_users(key: str, value: Any, signs: dict[str, bool], is_in_script: bool) -> bool:
    """Whether a key that we took after version 0.1 is set as a key of one's own was: with `+`, or in a file."""
    added = arguments.added_keys()
    if key not in added:
        return False
    pluses = [has_plus for name, has_plus in signs.items() if name.partition(".")[0] == key]
    faults: list[Fault] = []
    schema.load_leniently(Spec, {key: value}, "", faults)
    return any(pluses) or bool(faults) or (is_in_script and not pluses and value != added[key])
