"""What the commands that take overrides have in common."""

from __future__ import annotations

import argparse
import json

from omegaconf import OmegaConf

from orchestrator.config.cell import Cell, Invocation
from orchestrator.config.composing import compose_all
from orchestrator.config.loading import Purpose, load_cells
from orchestrator.errors import ConfigError
from orchestrator.secrets import mask


def cells_of(arguments: argparse.Namespace, purpose: Purpose) -> tuple[list[Cell], bool]:
    """The checked cells, and whether they are a sweep. `--cfg job` prints the config and exits."""
    invocation = Invocation(
        tuple(arguments.overrides),
        arguments.multirun,
        arguments.config_dir,
        arguments.config_name,
        tuple(arguments.script),
    )
    if not arguments.cfg:
        return load_cells(invocation, purpose)
    faults: list[str] = []
    configs = [mask(each.config) for each in compose_all(invocation, faults)[0]]
    if faults:
        raise ConfigError(faults)
    if arguments.json:
        print(json.dumps(configs[0] if len(configs) == 1 else configs, indent=2))
    else:
        print("---\n".join(map(OmegaConf.to_yaml, configs)), end="")
    raise SystemExit(0)
