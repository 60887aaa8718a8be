"""Files of weights cost a plan nothing: they are mapped and never read, and saved without their data."""

from __future__ import annotations

import ctypes
import os
import zipfile
from typing import Any

import torch

from orchestrator.patches import Function, Patches
from orchestrator.units import MIB

_LEAST_BYTES = 64 * MIB


def leave_unread(patches: Patches, recorder: ctypes.CDLL) -> None:
    def mapping(original: Function) -> Function:
        """Both safetensors and `torch.load` map a file with this."""

        def from_file(*args: Any, **kwargs: Any) -> Any:
            storage = original(*args, **kwargs)
            if storage.nbytes() >= _LEAST_BYTES:
                recorder.recorder_add_weights_file(
                    ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(storage.nbytes())
                )
            return storage

        return from_file

    def loading(original: Function) -> Function:
        def load(f: Any, *args: Any, **kwargs: Any) -> Any:
            is_large = (
                isinstance(f, str | os.PathLike)
                and zipfile.is_zipfile(f)
                and os.path.getsize(f) >= _LEAST_BYTES
            )
            return original(f, *args, **kwargs | ({"mmap": True} if is_large else {}))

        return load

    def saving(original: Function) -> Function:
        def save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
            if not (isinstance(f, str | os.PathLike) and _float_bytes(obj) >= _LEAST_BYTES):
                return original(obj, f, *args, **kwargs)
            with torch.serialization.skip_data():
                return original(obj, f, *args, **kwargs)

        return save

    def saving_safetensors(original: Function) -> Function:
        def save_file(tensors: dict[str, torch.Tensor], *args: Any, **kwargs: Any) -> Any:
            return original({} if _float_bytes(tensors) >= _LEAST_BYTES else tensors, *args, **kwargs)

        return save_file

    patches.after_import(
        "safetensors.torch", lambda module: patches.wrap(module, "save_file", saving_safetensors)
    )
    patches.wrap(torch.UntypedStorage, "from_file", mapping)
    patches.wrap(torch, "load", loading)
    patches.wrap(torch, "save", saving)


def _float_bytes(value: Any) -> int:
    if isinstance(value, dict | list | tuple):
        return sum(map(_float_bytes, value.values() if isinstance(value, dict) else value))
    return (
        value.numel() * value.itemsize if isinstance(value, torch.Tensor) and value.is_floating_point() else 0
    )
