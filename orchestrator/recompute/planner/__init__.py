"""Chooses what to recompute, from a trace. Ranks only apply its plan, and never import it."""

from orchestrator.recompute.planner.planner import Planner

__all__ = ["Planner"]
