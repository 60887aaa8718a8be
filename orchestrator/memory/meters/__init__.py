"""A meter for each kind of device, and one for the host."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

    from orchestrator.memory.meters.meter import Meter


def open_meter(device: torch.device, limit: int | None) -> tuple[Meter, str | None]:
    """The best meter for this device, and a note for the user if it is only the second best."""
    if device.type == "cuda":
        from orchestrator.memory.meters.cuda import CudaMeter

        return CudaMeter(device, limit), None
    from orchestrator.memory.meters.cpu import CountingMeter
    from orchestrator.memory.meters.profiler import ProfilerMeter
    from orchestrator.native import BuildError

    try:
        return CountingMeter(limit), None
    except BuildError as error:
        return ProfilerMeter(limit), (
            f"Memory was measured with torch's profiler, because {error}. Steps are slower, and "
            "memory.limit is checked only at the end of each phase."
        )
