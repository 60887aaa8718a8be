"""Text with one long example, so that one batch in 200 of 8 is long. It is a workload, and also a script."""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

EXAMPLES, LONG_AT = 1600, 1101


def collate(indices):
    tokens = torch.ones(len(indices), 256 if LONG_AT in indices else 16, dtype=torch.int64)
    return tokens, tokens.clone()


class Uneven:
    def model(self):
        return nn.Sequential(nn.Embedding(512, 32), nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 512))

    def batches(self, size, rank, world_size):
        sampler = DistributedSampler(range(EXAMPLES), world_size, rank, shuffle=False)
        return iter(DataLoader(range(EXAMPLES), size, sampler=sampler, collate_fn=collate))

    def loss(self, outputs, targets):
        return nn.functional.cross_entropy(outputs.flatten(0, 1), targets.flatten())


if __name__ == "__main__":
    work, device = Uneven(), "cuda" if torch.cuda.is_available() else "cpu"
    model = work.model().to(device)
    for inputs, targets in work.batches(int(sys.argv[1]), 0, 1):
        outputs = model(inputs.to(device))
        work.loss(outputs, targets.to(device)).backward()
