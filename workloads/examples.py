"""Turn a data set into an endless stream of batches, sharded over ranks.

A batch depends only on the seed and its step. So a resumed run continues exactly, and the global batch is
the same on any number of ranks. Data lives in numpy arrays, which the memory meter does not count.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from orchestrator.errors import InputError

Arrays = tuple[Any, Any]
"""numpy's, or pinned tensors."""
Key = tuple[int, ...]


class Examples(Protocol):
    def __len__(self) -> int: ...

    def read(self, indices: np.ndarray, key: Key) -> Arrays:
        """The inputs and targets at `indices`. Any augmentation is seeded by `key` and the index alone."""


def stream(
    examples: Examples, size: int, rank: int, world_size: int, seed: int, workers: int = 0, start: int = 0
) -> Iterator[tuple[Tensor, Tensor]]:
    """One rank's batches, after the first `start`."""
    requests = _requests(len(examples), size, rank, world_size, seed, start)
    reader = _Reader(examples)
    batches: Any = map(reader.__getitem__, requests)
    if workers:
        # With no generator of its own, a DataLoader draws from the global stream that dropout uses.
        batches = DataLoader(
            reader, batch_size=None, sampler=requests, num_workers=workers, generator=torch.Generator()
        )
    for batch in batches:
        if isinstance(batch, InputError):
            raise batch
        yield batch[0], batch[1]


def _requests(
    count: int, size: int, rank: int, world_size: int, seed: int, start: int
) -> Iterator[tuple[np.ndarray, Key]]:
    """Each epoch is shuffled anew and drops its partial batch. Data smaller than one batch repeats."""
    global_size = size * world_size
    per_epoch = max(count // global_size, 1)

    @functools.lru_cache(maxsize=1)
    def order(epoch: int) -> np.ndarray:
        shuffled = np.random.default_rng((seed, epoch)).permutation(count)
        return np.resize(shuffled, (per_epoch, world_size, size))[:, rank].copy()

    for step in itertools.count(start):
        epoch, batch = divmod(step, per_epoch)
        yield order(epoch)[batch], (seed, epoch)


class _Reader(Dataset[Any]):
    def __init__(self, examples: Examples) -> None:
        self.examples = examples

    def __getitem__(self, request: tuple[np.ndarray, Key]) -> tuple[Tensor, Tensor] | InputError:
        try:
            inputs, targets = self.examples.read(*request)
        except InputError as error:
            # Raised in a worker, it would reach the user wrapped in that worker's traceback.
            return error
        return torch.as_tensor(inputs), torch.as_tensor(targets)
