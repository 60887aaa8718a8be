"""A Hydra app that logs to wandb and can compile its model. It knows nothing of orchestrator.

docs/walkthrough-hydra.md asks whether compiling helps it.
"""

import hydra
import torch
import wandb
from omegaconf import DictConfig
from torch import nn


class Block(nn.Module):
    """Its normalisation and GELU are written out, so there is something for a compiler to fuse."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        h = self.up(x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6))
        return x + self.down(0.5 * h * (1 + torch.tanh(0.7979 * (h + 0.044715 * h**3))))


@hydra.main(config_path="conf", config_name="config", version_base=None)
def main(cfg: DictConfig) -> float:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = nn.Sequential(*(Block(cfg.width) for _ in range(cfg.layers))).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=cfg.lr)
    if cfg.compile:
        model.compile()

    with wandb.init(project="my-app", config=dict(cfg)) as run:
        for _ in range(cfg.steps):
            inputs = torch.randn(cfg.batch, cfg.width, device=device)
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(inputs), inputs.sin())
            loss.backward()
            optimizer.step()
            run.log({"mse": loss.item()})
    return loss.item()


if __name__ == "__main__":
    main()
