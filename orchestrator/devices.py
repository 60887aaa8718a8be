"""The devices of this machine, found without torch."""

from __future__ import annotations

import ctypes
import functools

from orchestrator.spec import GpuSpec

_DRIVER_ATTRIBUTES = {"multiprocessors": 16, "l2_cache": 38, "major": 75, "minor": 76}


@functools.cache
def local_card() -> GpuSpec | None:
    """This machine's first card, as its driver describes it. That opens no context on it."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    name, memory, value = ctypes.create_string_buffer(128), ctypes.c_size_t(), ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetName(name, len(name), 0):
        return None
    driver.cuDeviceTotalMem_v2(ctypes.byref(memory), 0)
    found = {}
    for key, number in _DRIVER_ATTRIBUTES.items():
        driver.cuDeviceGetAttribute(ctypes.byref(value), number, 0)
        found[key] = value.value
    capability = float(f"{found.pop('major')}.{found.pop('minor')}")
    return GpuSpec(name.value.decode(), memory.value, capability, **found)  # type: ignore[arg-type]
