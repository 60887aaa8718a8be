"""Whether a changed workload still fits a checkpoint. `resume` runs this before it submits anything.

It reads the spec on stdin, and prints the difference after a mark. The model is built without memory.
"""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path

import torch

from orchestrator import schema
from orchestrator.record import snapshot
from orchestrator.spec import Spec
from orchestrator.train.checkpoint_files import find_misfit
from orchestrator.train.workload import load_workload


def main(code: Path, checkpoint: Path, mark: str) -> None:
    snapshot.activate(code)
    workload = load_workload(schema.load(Spec, json.load(sys.stdin)))
    with torch.device("meta"):
        model = workload.model()
    if misfit := find_misfit(checkpoint, model.state_dict()):
        print(f"\n{mark}{misfit}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
    os._exit(0)  # the workload's threads need not end
