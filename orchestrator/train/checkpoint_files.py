"""The files of one checkpoint: whether they are whole, and their tensors without a second copy in memory.

A `.distcp` file is a row of `torch.save` archives. Each is a zip with checksums, which torch does not check.
"""

from __future__ import annotations

import dataclasses
import io
import mmap
import pickle
import struct
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch.distributed.checkpoint import FileSystemReader, LoadPlan, LoadPlanner, ReadItem
from torch.futures import Future

_INDEX, _CHECKSUM = ".metadata", ".metadata.crc32"
_LOCAL_HEADER = struct.Struct("<26xHH")  # of a zip's member: the lengths of its name and its padding


def seal(folder: Path) -> None:
    (folder / _CHECKSUM).write_text(_index_checksum(folder))


def find_damage(folder: Path, rank: int) -> str | None:
    """Read the index and this rank's file through."""
    name = _INDEX
    try:
        if (folder / _CHECKSUM).exists() and (folder / _CHECKSUM).read_text() != _index_checksum(folder):
            raise ValueError("its checksum is wrong")
        places = FileSystemReader(folder).read_metadata().storage_data.values()
        own = [place for place in places if place.relative_path.startswith(f"__{rank}_")]
        for place in sorted(own, key=lambda place: place.offset):
            name = place.relative_path
            with (folder / name).open("rb") as file, zipfile.ZipFile(_Slice(file, place)) as archive:
                if archive.testzip():
                    raise ValueError("a checksum is wrong")
    except (PermissionError, ImportError, MemoryError):
        raise  # those are not the checkpoint's fault
    except Exception as error:  # a damaged pickle can raise anything
        return f"{name}: {getattr(error, 'strerror', None) or error}"
    return None


def find_misfit(folder: Path, state: Mapping[str, Any]) -> str | None:
    """How a model's state dict differs from the saved one, in names or shapes."""
    entries = FileSystemReader(folder).read_metadata().state_dict_metadata
    saved = {key.removeprefix("model."): entry for key, entry in entries.items() if key.startswith("model.")}
    for name, value in state.items():
        if isinstance(value, torch.Tensor):
            if name not in saved:
                return f"the checkpoint has no {name}"
            if (shape := tuple(getattr(saved[name], "size", ()))) != tuple(value.shape):
                return f"{name} has the shape {tuple(value.shape)}, and {shape} in the checkpoint"
    gone = (name for name in saved if name not in state and "_extra_state" not in name)
    return next((f"the model has no {name}" for name in gone), None)


class MappingReader(FileSystemReader):
    """Copies each tensor from the mapped file to its place. torch's own reader first loads it beside that."""

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        rest = [item for item in plan.items if not (item.lengths.numel() > 1 and self._copy(item, planner))]
        return super().read_data(dataclasses.replace(plan, items=rest), planner)

    def _copy(self, item: ReadItem, planner: LoadPlanner) -> bool:
        place = self.storage_data[item.storage_index]
        with Path(self.path, place.relative_path).open("rb") as file:
            try:
                tensor = _mapped_tensor(file, place)
            except (pickle.UnpicklingError, OSError):  # no plain tensor, or a file system that cannot map
                return False
        for dimension, (start, length) in enumerate(zip(item.storage_offsets, item.lengths, strict=True)):
            tensor = tensor.narrow(dimension, start, length)
        target = planner.resolve_tensor(item).detach()
        planner.commit_tensor(item, target.copy_(tensor))
        return True


def _mapped_tensor(file: BinaryIO, place: Any) -> torch.Tensor:
    window = _Slice(file, place)
    with zipfile.ZipFile(window) as archive:
        root = archive.namelist()[0].partition("/")[0]
        (dtype, key), offset, size, stride = _Layout(io.BytesIO(archive.read(f"{root}/data.pkl"))).load()
        member = archive.getinfo(f"{root}/data/{key}")
    window.seek(member.header_offset)
    start = sum(_LOCAL_HEADER.unpack(window.read(_LOCAL_HEADER.size))) + file.tell()
    lead = start % mmap.ALLOCATIONGRANULARITY
    memory = mmap.mmap(file.fileno(), lead + member.file_size, access=mmap.ACCESS_COPY, offset=start - lead)
    return torch.frombuffer(memory, dtype=dtype, offset=lead).as_strided(size, stride, offset)


class _Layout(pickle.Unpickler):
    """Reads a plain tensor's pickle as its storage's type and name, its offset, size and stride."""

    def find_class(self, module: str, name: str) -> Any:
        types = {
            "Float": torch.float32,
            "Double": torch.float64,
            "Half": torch.half,
            "BFloat16": torch.bfloat16,
        }
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *arguments: arguments[:4]
        if (module, name) == ("collections", "OrderedDict"):
            return dict
        if module == "torch" and name.removesuffix("Storage") in types:
            return types[name.removesuffix("Storage")]
        raise pickle.UnpicklingError(name)

    def persistent_load(self, storage: Any) -> Any:
        return storage[1:3]


class _Slice(io.RawIOBase):
    """One archive of a file, as a file of its own."""

    def __init__(self, file: BinaryIO, place: Any) -> None:
        self._file, self._start, self._end = file, place.offset, place.offset + place.length
        file.seek(self._start)

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = (self._start, self._file.tell(), self._end)[whence]
        return int(self._file.seek(max(origin + offset, self._start)) - self._start)

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(max(0, min(len(buffer), self._end - self._file.tell())))
        buffer[: len(data)] = data
        return len(data)


def _index_checksum(folder: Path) -> str:
    return f"{zlib.crc32((folder / _INDEX).read_bytes()):08x}"
