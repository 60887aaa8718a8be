"""A GPT-2-sized transformer on random tokens, under DDP. It knows nothing of orchestrator, and needs GPUs.

docs/walkthrough-slurm.md runs it out of memory, and then makes it fit.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

VOCABULARY, TOKENS, WIDTH, LAYERS = 50_304, 1024, 768, 12


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        layers = (nn.TransformerEncoderLayer(WIDTH, 12, 4 * WIDTH, batch_first=True) for _ in range(LAYERS))
        self.layers = nn.Sequential(*layers)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.layers(self.embedding(tokens)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=64, help="sequences for each rank in one step")
    parser.add_argument("--accumulate", type=int, default=1, help="micro-batches that share them")
    parser.add_argument("--steps", type=int, default=5)
    arguments = parser.parse_args()

    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    with device:
        model = DistributedDataParallel(Transformer())
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)

    for _ in range(arguments.steps):
        optimizer.zero_grad()
        for tokens in torch.randint(VOCABULARY, (arguments.batch, TOKENS), device=device).chunk(
            arguments.accumulate
        ):
            with torch.autocast("cuda", torch.bfloat16):
                loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
            (loss / arguments.accumulate).backward()
        optimizer.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
