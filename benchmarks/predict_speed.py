"""What a plan costs: `python -m benchmarks.predict_speed`. Times are CPU seconds, the least of three."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

_PLAN = [str(Path(sys.executable).with_name("orchestrator")), "plan"]
_RATIO_TARGET, _BYTES_TARGET = 2.0, 2e9
_REPEATS = 3


def cost(command: list[str]) -> tuple[float, int]:
    """CPU seconds of the command and its children, and the largest resident size among them."""
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"{' '.join(command)} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024


def seconds(command: list[str]) -> float:
    return min(cost(command)[0] for _ in range(_REPEATS))


def main() -> None:
    base = seconds([sys.executable, "-c", "import torchvision"])
    print(f"import torchvision: {base:.1f} s")
    for batch in (8, 512, 1024, 4096, 65536):
        taken = seconds([*_PLAN, "workload=resnet50", "gpu=a100_80gb", f"batch_size={batch}"])
        print(
            f"ResNet-50 at batch {batch}: {taken:.1f} s, {taken / base:.2f} times (target {_RATIO_TARGET:g})"
        )
    ranks = "launcher.nodes=8 launcher.gpus_per_node=8"
    gpt = f"workload=gpt workload.size=7b gpu=h100_80gb precision=bf16 batch_size=64 {ranks}"
    for parallel in ("ddp", "fsdp"):
        taken, resident = cost([*_PLAN, *gpt.split(), f"parallel={parallel}"])
        print(
            f"7B GPT on 64 ranks, {parallel}: {resident / 1e9:.2f} GB (target {_BYTES_TARGET / 1e9:g}), {taken:.0f} s"
        )
    script = Path(__file__).with_name("cards") / "scripts/fsdp_llama.py"
    taken, resident = cost(
        [*_PLAN, "gpu=h100_80gb", *ranks.split(), "--", str(script), "--size", "70b", "--tp", "8"]
    )
    print(
        f"Llama-70B script on 64 ranks: {taken / base:.1f} times (target 12), {resident / 1e9:.2f} GB (target 4)"
    )


if __name__ == "__main__":
    main()
