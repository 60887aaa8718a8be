"""The files of one checkpoint, in the format of torch.distributed.checkpoint, written and read piece by piece.

A `.distcp` file is a row of `torch.save` archives. Each is a zip with checksums, which torch does not check.
"""

from __future__ import annotations

import contextlib
import io
import mmap
import pickle
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType

from orchestrator.parallel.pieces import Entry, Piece, Shapes, copy_part
from orchestrator.train.offload import host_tensor

_INDEX, _CHECKSUM = ".metadata", ".metadata.crc32"
_LOCAL_HEADER = struct.Struct("<26xHH")  # of a zip's member: the lengths of its name and its padding


def write(folder: Path, entries: Mapping[str, Any], group: Any, on_copied: Callable[[], None] | None) -> None:
    """With `on_copied`, this rank's share is first copied to the host, after which training may change it."""
    writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)
    dcp.save({}, storage_writer=writer, planner=_Planner(entries, on_copied), process_group=group)


class _Planner(dcp.DefaultSavePlanner):
    def __init__(self, entries: Mapping[str, Any], on_copied: Callable[[], None] | None) -> None:
        super().__init__(flatten_state_dict=False)
        self._on_copied, self._items, self._values = on_copied, [], dict[MetadataIndex, Any]()
        for key, entry in entries.items():
            if not isinstance(entry, Entry):
                self._items.append(dcp.WriteItem(MetadataIndex(key), WriteItemType.BYTE_IO))
                torch.save(entry, self._values.setdefault(MetadataIndex(key), io.BytesIO()))
                continue
            for offsets, values in entry.pieces:
                index, chunk = (
                    MetadataIndex(key, offsets),
                    ChunkStorageMetadata(torch.Size(offsets), values.shape),
                )
                data = TensorWriteData(chunk, TensorProperties(values.dtype), entry.shape)
                self._items.append(dcp.WriteItem(index, WriteItemType.SHARD, tensor_data=data))
                self._values[index] = values

    def create_local_plan(self) -> dcp.SavePlan:
        return dcp.SavePlan(self._items)

    def finish_plan(self, new_plan: dcp.SavePlan) -> dcp.SavePlan:
        self._values = {item.index: self._values[item.index] for item in new_plan.items}
        if self._on_copied:
            for index, value in self._values.items():
                if isinstance(value, torch.Tensor):
                    self._values[index] = host_tensor(value.shape, value.dtype, is_pinned=False).copy_(value)
            self._on_copied()
        return new_plan

    def resolve_data(self, write_item: dcp.WriteItem) -> Any:
        return self._values.pop(write_item.index)


def seal(folder: Path) -> None:
    (folder / _CHECKSUM).write_text(_index_checksum(folder))


def find_damage(folder: Path, rank: int, world_size: int) -> str | None:
    """Read the index and this rank's share of the files through."""
    name = _INDEX
    try:
        if (folder / _CHECKSUM).exists() and (folder / _CHECKSUM).read_text() != _index_checksum(folder):
            raise ValueError("its checksum is wrong")
        places = dcp.FileSystemReader(folder).read_metadata().storage_data.values()
        own = [place for place in places if int(place.relative_path.split("_")[2]) % world_size == rank]
        for place in sorted(own, key=lambda place: (place.relative_path, place.offset)):
            name = place.relative_path
            with (folder / name).open("rb") as file, zipfile.ZipFile(_Slice(file, place)) as archive:
                if archive.testzip():
                    raise ValueError("a checksum is wrong")
    except (PermissionError, ImportError, MemoryError):
        raise  # those are not the checkpoint's fault
    except Exception as error:  # a damaged pickle can raise anything
        return f"{name}: {getattr(error, 'strerror', None) or error}"
    return None


def find_misfit(folder: Path, shapes: Shapes) -> str | None:
    """How a model differs from the saved one, in names or shapes."""
    saved = SavedModel(folder).shapes
    for name, shape in shapes.items():
        if shape is not None and name not in saved:
            return f"the checkpoint has no {name}"
        if shape is not None and saved[name] != shape:
            return f"{name} has the shape {tuple(shape)}, and {tuple(saved[name] or ())} in the checkpoint"
    gone = (name for name in saved if name not in shapes and "_extra_state" not in name)
    return next((f"the model has no {name}" for name in gone), None)


class Saved:
    """Copies from the mapped files to a piece's place. torch's own reader first loads a tensor beside that."""

    def __init__(self, folder: Path) -> None:
        metadata = dcp.FileSystemReader(folder).read_metadata()
        self.folder, self._places = folder, metadata.storage_data
        self.entries: dict[str, Any] = metadata.state_dict_metadata

    def shape(self, key: str) -> torch.Size | None:
        return getattr(self.entries[key], "size", None)

    def read(self, key: str, pieces: Iterable[Piece]) -> None:
        for offsets, values in pieces:
            for chunk in self.entries[key].chunks:
                target, within = values, []
                for dim, (offset, start, size) in enumerate(
                    zip(offsets, chunk.offsets, chunk.sizes, strict=True)
                ):
                    low, high = max(offset, start), min(offset + values.size(dim), start + size)
                    target = (
                        target.narrow(dim, low - offset, high - low)
                        if low < high
                        else target.narrow(dim, 0, 0)
                    )
                    within.append(low - start)
                if target.numel():
                    copy_part(self._load(MetadataIndex(key, chunk.offsets)), within, target, is_mapped=True)

    def value(self, key: str) -> Any:
        if (shape := self.shape(key)) is None:
            return self._load(MetadataIndex(key), is_tensor=False)
        whole = torch.empty(shape, dtype=self.entries[key].properties.dtype)
        self.read(key, [Piece((0,) * len(shape), whole)])
        return whole

    def _load(self, index: MetadataIndex, is_tensor: bool = True) -> Any:
        place = self._places[index]
        with (self.folder / place.relative_path).open("rb") as file:
            # It may be of a rare type, or on a file system that cannot map.
            with contextlib.suppress(pickle.UnpicklingError, OSError):
                if is_tensor:
                    return _mapped_tensor(file, place)
            return torch.load(io.BytesIO(_Slice(file, place).readall()), "cpu", weights_only=is_tensor)


class SavedModel(Saved):
    """The weights and buffers alone, under the model's names."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        names = (key.removeprefix("model.") for key in self.entries if key.startswith("model."))
        self.shapes = {name: self.shape(f"model.{name}") for name in names}

    def read(self, name: str, pieces: Iterable[Piece]) -> None:
        super().read(f"model.{name}", pieces)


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
            "Byte": torch.uint8,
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
