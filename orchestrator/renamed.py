"""Keeps the modules and names of version 0.1 working, for run folders, queued jobs and users' programs.

Nothing else in the package uses an old name. Whoever moves or renames a released one adds a line here.
"""

import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from operator import attrgetter
from types import ModuleType
from typing import Any


def _each(old: str, new: str, names: str) -> dict[str, str]:
    return {old + name: new + name for name in names.split()}


MODULES = {
    "explain.course": "explain.events",
    "explain.voices": "explain.outputs",
    **{
        f"explain.{name}_wordings": f"explain.wordings.{name}"
        for name in ("device", "host", "library", "other")
    },
    "launch.local_queue": "launch.local.queue",
    "launch.ray_api": "launch.ray.dashboard",
    **_each("launch.ray_", "launch.ray.", "actor driver endings journal launcher mirror nodes package"),
    **_each("launch.ray_", "launch.ray.", "private settings"),
    **_each("launch.slurm_", "launch.slurm.", "batch commands endings resources restarts settings site task"),
    "memory.last_words": "memory.failure",
    **_each("memory.", "memory.meters.", "cpu cuda host meter profiler"),
    **_each("memory.attribution_", "memory.attribution.", "holders internals ledger"),
    "predict.card": "tracing.card.properties",
    "predict.collectives": "tracing.peers",
    "predict.forecast": "predict.predictor",
    "predict.hollow": "tracing.hollow.storages",
    "predict.rehearsal": "tracing.hollow.workload",
    "predict.room": "predict.replay",
    "predict.trials": "predict.candidates",
    **_each("predict.", "tracing.", "samples trace"),
    **_each(
        "predict.", "tracing.hollow.", "compiled convolution copies cpu_kernels cuda_dispatch cuda_kernels"
    ),
    **_each("predict.", "tracing.hollow.", "internals operations reads shapes tracer"),
    "recompute.patching": "recompute.modules",
    "recompute.rehearsal": "recompute.planner.step",
    **_each("recompute.", "recompute.planner.", "cost graph solver stages survey timeline"),
    "record.findings_attribution": "record.attribution",
    **_each("record.", "analysis.", "comparison findings hangs store summary verdict"),
    **_each("record.findings_", "analysis.findings.", "growth retained"),
    "record.peers": "peers",
    "script.patches": "patches",
    **_each("script.", "script.sandbox.", "isolation landlock overlay"),
    **_each("script.", "script.watch.", "hooks internals steps"),
    "tracking.story": "tracking.related",
    **_each("train.algoperf_", "train.algoperf.", "api search workload"),
    "train.parallel": "parallel.layout",
}

NAMES = {
    "cli.run:see_through": "cli.run:wait_and_report",
    "config.sources:tell_of_namesakes": "config.sources:warn_of_namesakes",
    "control.fit:Trial": "record.fits:BatchTrial",
    "explain.course:Course": "explain.events:LogEvents",
    "explain.course:Happening": "explain.events:EventKind",
    "explain.diagnosis:OOM_KINDS": "kinds:OOM_KINDS",
    "explain.messages:mask_secrets": "secrets:redact",
    "explain.voices:Voice": "explain.outputs:ProcessOutput",
    "explain.voices:gather_voices": "explain.outputs:split_by_process",
    **_each("launch.local:", "launch.local.launcher:", "HOST LocalRequest"),
    "launch.ray_nodes:see_through": "launch.ray.nodes:reserve_and_record",
    "launch.slurm:SlurmRequest": "launch.slurm.launcher:SlurmRequest",
    **_each("memory.attribution:", "memory.attribution.probe:", "Attributor FIRST_STEPS"),
    "memory.meter:open_meter": "memory.meters:open_meter",
    "predict.collectives:parallelize": "parallel.layout:parallelize",
    "predict.forecast:Forecaster": "predict.predictor:Predictor",
    "predict.plan:UntraceableError": "errors:UntraceableError",
    "predict.rehearsal:explained": "tracing.errors:explained",
    "predict.remedies:piles": "predict.remedies:combinations",
    "predict.room:Reading": "predict.replay:SpanReading",
    "predict.room:Room": "predict.replay:DeviceMemory",
    "predict.shapes:leaves": "tracing.kernels:leaves",
    "predict.tracer:Tracer": "tracing.hollow.tracer:HollowTracer",
    "predict.trials:Trial": "predict.candidates:Candidate",
    "predict.trials:Trials": "predict.candidates:Candidates",
    "recompute.internals:on_its_own": "recompute.internals:in_default_modes",
    "recompute.timeline:Scratch": "tracing.hollow.tracer:Scratch",
    "record.findings_attribution:KINDS": "kinds:KINDS",
    **_each(
        "record.findings_attribution:", "analysis.attribution:", "against attribution_of recorded subtract"
    ),
    "record.hangs:last_words": "analysis.hangs:error_text",
    "record.result:OOM_KINDS": "kinds:OOM_KINDS",
    **_each("record.store:", "record.lookup:", "find find_one script_twin"),
    "script.internals:unseen": "script.watch.internals:without_dynamo",
    "script.rank:meet_model": "script.rank:attach_to_model",
    "tracking.story:Story": "tracking.related:RelatedRuns",
    "train.algoperf:Submission": "train.algoperf.submission:Submission",
    **_each("train.checkpoint:", "train.checkpoint_state:", "FORMAT"),
    **_each("train.parallel:", "train.optimizers:", "local_optimizer optimizer_for"),
}


def _field(records: Any, event: str, name: str, kind: type) -> object:
    value = records.events.get(event, {}).get(name)
    return value if isinstance(value, kind) else None


# Of a class, in the module that defines it today.
ATTRIBUTES = {
    "record.digest:RankRecords.field": _field,
    "explain.messages:Message.voice": "output",
    "predict.candidates:Candidate.room": "memory",
    "predict.predictor:Predictor.trials": "candidates",
    "record.beat:Beat.last_words": "error",
}

_PREFIX = "orchestrator."
_CHANGED = {key.partition(":")[0] for key in (*NAMES, *ATTRIBUTES)}


def _add_old_names(module: ModuleType, name: str) -> None:
    """Give `module` the names that module `name` had. Each is imported only if somebody asks for it."""
    earlier = vars(module).get("__getattr__")

    def find(attribute: str) -> object:
        if target := NAMES.get(f"{name}:{attribute}"):
            home, _, new = target.partition(":")
            return getattr(importlib.import_module(_PREFIX + home), new)
        if earlier:
            return earlier(attribute)
        raise AttributeError(f"module {module.__name__!r} has no attribute {attribute!r}")

    vars(module)["__getattr__"] = find
    for key, new in ATTRIBUTES.items():
        if key.startswith(f"{name}:"):
            owner, old = key.partition(":")[2].split(".")
            setattr(getattr(module, owner), old, property(attrgetter(new)) if isinstance(new, str) else new)


class _Loader(SourceFileLoader):
    """Its `path` is today's file, which is also what `python -m` runs."""

    def exec_module(self, module: ModuleType) -> None:
        name = self.name.removeprefix(_PREFIX)
        if name in MODULES:
            module = sys.modules[self.name] = importlib.import_module(_PREFIX + MODULES[name])
        else:
            super().exec_module(module)
        _add_old_names(module, name)


def find_spec(fullname: str, path: Sequence[str] | None) -> ModuleSpec | None:
    name = fullname.removeprefix(_PREFIX)
    if name in MODULES:
        today = importlib.util.find_spec(_PREFIX + MODULES[name])
    elif name in _CHANGED:
        today = PathFinder.find_spec(fullname, path)
    else:
        return None
    assert today and today.origin
    return importlib.util.spec_from_file_location(
        fullname, today.origin, loader=_Loader(fullname, today.origin)
    )
