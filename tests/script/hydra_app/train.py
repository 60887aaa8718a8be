"""A user's Hydra app. It knows nothing of orchestrator."""

import os
from pathlib import Path

import hydra
import torch
import torch.distributed as dist
from hydra.core.hydra_config import HydraConfig


@hydra.main(config_path="conf", config_name="config", version_base=None)
def main(cfg):
    dist.init_process_group("gloo")
    model = hydra.utils.instantiate(cfg.model)
    for _ in range(cfg.steps):
        model(torch.ones(cfg.batch, 8)).mean().backward()
    folder = Path(HydraConfig.get().runtime.output_dir)
    (folder / f"rank{dist.get_rank()}.txt").write_text(
        f"{model.edition} {cfg.model.width} {cfg.hf_token[::-1]}"
    )
    dist.destroy_process_group()
    return torch.tensor(float(cfg.model.width + 1000 * int(os.environ["RANK"])))


if __name__ == "__main__":
    main()
