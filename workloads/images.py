"""Image data: noise, and a folder with one sub-folder for each class."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from orchestrator.errors import InputError
from orchestrator.workloads.examples import Arrays, Key

_SYNTHETIC_COUNT = 2**16
_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".tif", ".tiff", ".webp")
# Without this list, Pillow would hand a file that only claims to be one of those to any decoder it has.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
_HELD_OUT_FOLDERS = ("val", "valid", "validation", "test")
_CROP_AREA = (0.08, 1.0)
_CROP_LOG_ASPECT = (math.log(3 / 4), math.log(4 / 3))
_CENTRE_CROP = 224 / 256

Box = tuple[float, float, float, float]


@dataclass(frozen=True)
class Normalization:
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        """Bytes in NCHW as floats of mean 0 and deviation 1."""
        values = pixels.astype(np.float32, order="C")
        values -= 255 * np.array(self.mean, np.float32)[:, None, None]
        values /= 255 * np.array(self.std, np.float32)[:, None, None]
        return values


IMAGENET = Normalization((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


class SyntheticImages:
    """Overlapping windows on one strip of noise, so that a batch costs one copy and no random numbers."""

    def __init__(self, side: int, classes: int, key: Key) -> None:
        random = np.random.default_rng(key)
        self.shape = (3, side, side)
        self.labels = random.integers(classes, size=_SYNTHETIC_COUNT)
        self.noise = random.standard_normal(math.prod(self.shape) + _SYNTHETIC_COUNT, np.float32)

    def __len__(self) -> int:
        return _SYNTHETIC_COUNT

    def read(self, indices: np.ndarray, key: Key) -> Arrays:
        shape, length = (len(indices), *self.shape), math.prod(self.shape)
        # For a card, straight into the memory that it is copied from.
        batch: Any = (
            torch.empty(shape, pin_memory=True)
            if torch.cuda.is_initialized()
            else np.empty(shape, np.float32)
        )
        for image, start in zip(np.asarray(batch).reshape(-1, length), indices, strict=True):
            image[:] = self.noise[start : start + length]
        return batch, self.labels[indices]


class ImageFolder:
    """ImageNet's transforms: a random resized crop and flip for training, a centre crop when held out."""

    def __init__(self, root: Path, held_out: bool, side: int, normalization: Normalization) -> None:
        self.augment, self.side, self.normalization = not held_out, side, normalization
        labels = {name: label for label, name in enumerate(class_names(root))}
        folder = _split_folder(root, held_out)
        names = _classes_in(folder)
        if unknown := [name for name in names if name not in labels]:
            raise InputError(
                f"{folder / unknown[0]} is not a class of the training images; rename or move it"
            )
        files = [(path, labels[name]) for name in names for path in sorted(_image_files(folder / name))]
        # Arrays, not lists: forked workers would copy every page of a list as they count its references.
        self.paths = np.array([os.fsencode(path) for path, _ in files])
        self.labels = np.array([label for _, label in files], np.int64)

    def __len__(self) -> int:
        return len(self.paths)

    def read(self, indices: np.ndarray, key: Key) -> Arrays:
        pixels = np.stack([self._pixels(index, key) for index in indices])
        return self.normalization(pixels.transpose(0, 3, 1, 2)), self.labels[indices]

    def _pixels(self, index: int, key: Key) -> np.ndarray:
        image = _open_rgb(os.fsdecode(self.paths[index]))
        random = np.random.default_rng((*key, index + 1))
        box = _random_box(*image.size, random) if self.augment else _centre_box(*image.size, _CENTRE_CROP)
        pixels = np.asarray(image.resize((self.side, self.side), Image.Resampling.BILINEAR, box))
        return pixels[:, ::-1] if self.augment and random.random() < 0.5 else pixels


def class_names(root: Path) -> list[str]:
    """The training classes, in the order of their labels."""
    return _classes_in(_split_folder(root, held_out=False))


def _split_folder(root: Path, held_out: bool) -> Path:
    folders = {entry.name.lower(): root / entry.name for entry in _entries(root) if entry.is_dir()}
    if "train" not in folders:
        return root
    # CIFAR-100 has a class of that name. A split holds class folders; a class holds images.
    if not any(entry.is_dir() for entry in _entries(folders["train"])):
        return folders["train"] if folders.keys() <= {"train", *_HELD_OUT_FOLDERS} else root
    names = (*_HELD_OUT_FOLDERS, "train") if held_out else ("train",)
    return next(folders[name] for name in names if name in folders)


def _classes_in(folder: Path) -> list[str]:
    names = [e.name for e in _entries(folder) if e.is_dir() and any(_image_files(folder / e.name))]
    if not names:
        raise InputError(
            f"{folder} has no sub-folder with images; lay them out as {folder / 'CLASS' / 'NAME.jpg'}"
        )
    return sorted(names)


def _image_files(folder: Path, parents: frozenset[Path] = frozenset()) -> Iterator[str]:
    if (real := folder.resolve()) in parents:
        return
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _image_files(folder / entry.name, parents | {real})
        elif entry.name.lower().endswith(_SUFFIXES):
            yield entry.path


def _entries(folder: Path) -> Iterator[os.DirEntry[str]]:
    """A folder's entries, less those that editors, archivers and file servers leave behind."""
    try:
        with os.scandir(folder) as entries:
            yield from (e for e in entries if not e.name.startswith((".", "__MACOSX", "@eaDir")))
    except OSError as error:
        raise InputError(f"cannot list {folder}: {error.strerror}; check data.path") from None


def _open_rgb(path: str) -> Image.Image:
    try:
        with Image.open(path, formats=_FORMATS) as file:
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I"):
                # `convert` would clip 16-bit grey to white.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            return (image.convert("RGBA") if "transparency" in image.info else image).convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        reason = "not an image" if isinstance(error, Image.UnidentifiedImageError) else error
        raise InputError(f"cannot read {path} ({reason}); replace or remove it") from None


def _random_box(width: int, height: int, random: np.random.Generator) -> Box:
    for _ in range(10):
        area = width * height * random.uniform(*_CROP_AREA)
        aspect = math.exp(random.uniform(*_CROP_LOG_ASPECT))
        across, down = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < across <= width and 0 < down <= height:
            left, top = int(random.integers(width - across + 1)), int(random.integers(height - down + 1))
            return left, top, left + across, top + down
    return _centre_box(width, height, 1.0)


def _centre_box(width: int, height: int, share: float) -> Box:
    side = min(width, height) * share
    return (width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2
