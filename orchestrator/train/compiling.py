"""`torch.compile`, and the private parts of torch that say what it did."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from orchestrator.errors import InputError, suggest
from orchestrator.parallel.layout import divides_weights
from orchestrator.parallel.pipeline import blocks_of
from orchestrator.schema import flatten
from orchestrator.spec import CompileSpec, Spec

_REASONS_KEPT = 5


def compile_model(model: nn.Module, spec: Spec, device: torch.device, backend: Any = None) -> nn.Module:
    """Compile as the spec says. `backend` stands in for the spec's own, without its options."""
    section = spec.compile
    if section.backend is None:
        return model
    if section.activation_memory_budget is not None:
        from torch._functorch import config

        config.activation_memory_budget = section.activation_memory_budget
    arguments = {"backend": backend} if backend else backend_arguments(section)
    arguments |= {"dynamic": section.dynamic, "fullgraph": section.fullgraph}
    if divides_weights(spec):
        # Dynamo cannot trace FSDP's hooks or a stage's messages, so the graphs lie between them.
        for _, block in blocks_of(model) or [("", model)]:
            block.forward = torch.compile(block.forward, **arguments)
        return model
    compiled: Any = torch.compile(model, **arguments)
    return compiled


def backend_arguments(section: CompileSpec) -> dict[str, Any]:
    from torch import _inductor

    backends = torch.compiler.list_backends(exclude_tags=())
    if section.backend not in backends:
        raise InputError(f"compile.backend={section.backend}: {suggest(section.backend, backends)}")
    if section.backend != "inductor":
        return {"backend": section.backend, "mode": section.mode, "options": section.options or None}
    options, known, modes = flatten(section.options), _inductor.list_options(), _inductor.list_mode_options()
    for key in options.keys() - set(known):
        raise InputError(f"compile.options.{key}: Inductor has no such option; {suggest(key, known)}")
    if section.mode and section.mode not in modes:
        raise InputError(f"compile.mode={section.mode}: {suggest(section.mode, modes)}")
    # torch takes a mode or options, never both, and a mode is only a set of options.
    return {"backend": "inductor", "options": modes[section.mode or "default"] | options}


def uses_cuda_graphs(section: CompileSpec) -> bool:
    return section.uses_cuda_graphs


class CompileWatch:
    """Follows Dynamo: whether it is at work now, and what it has done so far."""

    def __init__(self, on_change: Callable[[bool], None], note: Callable[[str], None]) -> None:
        from torch import _dynamo

        self._on_change, self._note = on_change, note
        self._unreported = False
        _dynamo.on_compile_start(self._started)
        _dynamo.on_compile_end(self._ended)

    def take_report(self) -> dict[str, Any] | None:
        if not self._unreported:
            return None
        from torch._dynamo import utils

        self._unreported = False
        counters, compiles = utils.counters, utils.get_compilation_metrics()
        if skips := counters["inductor"]["cudagraph_skips"]:
            self._note(f"CUDA graphs were skipped for {skips} graph(s); a rank's log says why.")
        if any("limit" in str(reason) and "compile" in str(reason) for reason in counters["unimplemented"]):
            self._note("Dynamo reached its limit of recompiles, so part of the model ran eagerly.")
        frames = {str(entry.compile_id) for entry in compiles if entry.is_forward is not False}
        return {
            "seconds": utils.calculate_time_spent().get("total_wall_time"),
            "graphs": counters["stats"]["unique_graphs"],
            "graph_breaks": sum(counters["graph_break"].values()),
            "break_reasons": [
                str(reason).strip().splitlines()[0][:200]
                for reason, _ in counters["graph_break"].most_common(_REASONS_KEPT)
            ],
            # An id is frame/count, and a count above 0 is that frame compiled again.
            "recompiles": sum("/" in frame and not frame.endswith("/0") for frame in frames),
        }

    def _started(self, *_: object) -> None:
        self._unreported = True
        self._on_change(True)

    def _ended(self, *_: object) -> None:
        self._on_change(False)
