"""Tiny, paced by files in the working folder, so that a test can act while it trains and then let it finish."""

import time
from pathlib import Path

from tiny import Tiny

from orchestrator.workloads.gpt import GptWorkload


class Paced(Tiny):
    def __init__(self, stall_in_checkpoint=None):
        super().__init__()
        if stall_in_checkpoint:
            self._stall_in_checkpoint(stall_in_checkpoint)

    def batches(self, size, rank, world_size, start=0):
        for batch in super().batches(size, rank, world_size, start):
            if Path("slow").exists():
                time.sleep(1)
            yield batch

    def _stall_in_checkpoint(self, step):
        """Once, with every rank's part of that step's checkpoint written and its index not."""
        from torch.distributed.checkpoint import FileSystemWriter

        finish = FileSystemWriter.finish

        def stalling(writer, *arguments, **options):
            if self.steps_begun == step and not Path("stalled").exists():
                Path("stalled").touch()
                time.sleep(3600)
            return finish(writer, *arguments, **options)

        FileSystemWriter.finish = stalling


class PacedGpt(GptWorkload):
    def __init__(self):
        super().__init__(seq_len=8, width=32, layers=2)

    def batches(self, size, rank, world_size, start=0):
        for batch in super().batches(size, rank, world_size, start):
            if Path("slow").exists():
                time.sleep(1)
            yield batch
