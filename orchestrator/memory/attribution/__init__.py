"""`memory.detail`: which kinds of tensor and which modules hold the memory."""

from orchestrator.memory.attribution.probe import attach

__all__ = ["attach"]
