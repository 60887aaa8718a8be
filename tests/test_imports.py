"""Imports run in one direction, and heavy libraries stay where they belong."""

import ast
import subprocess
import sys

import pytest

from orchestrator.paths import package_dirs

# What each package may import as its modules load, besides itself and the top-level modules.
MAY_IMPORT = {
    "explain": set(),
    "workloads": set(),
    "recompute": {"tracing"},
    "record": {"recompute"},
    "memory": {"record"},
    "train": {"memory", "record", "recompute"},
    "script": {"train", "memory", "record", "tracing"},
    "tracing": {"script", "train", "recompute"},
    "predict": {"tracing", "script", "train", "memory", "record", "recompute"},
    "report": {"record", "predict"},
    "tracking": {"record", "report"},
    "node": {"tracing", "tracking", "predict", "memory", "record", "launch"},
    "config": {"train"},
    "control": {"config", "node", "record", "predict", "report", "script", "tracking"},
    "launch": {"control", "config", "node", "record", "tracking"},
    "cli": {"control", "config", "report", "record", "tracking", "predict", "explain", "node"},
}
HEAVY = ("torch", "hydra", "omegaconf", "submitit", "ray", "wandb", "rich", "plotly")


def sources():
    for name, folder in package_dirs().items():
        for path in folder.rglob("*.py"):
            parts = (*name.split("/"), *path.relative_to(folder).with_suffix("").parts)
            yield parts, ast.parse(path.read_text())


def imported(statements):
    for node in statements:
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def heavy_after(*modules):
    code = f"import sys, {', '.join(modules)}; print(*(name for name in {HEAVY} if name in sys.modules))"
    return set(
        subprocess.run(
            [sys.executable, "-c", code], capture_output=True, text=True, check=True
        ).stdout.split()
    )


def test_packages_import_only_what_lies_below_them():
    wrong = [
        f"{'.'.join(parts)} imports {name}"
        for parts, tree in sources()
        if len(parts) > 2 and parts[1] != "conf"
        for name in imported(tree.body)
        if name.startswith("orchestrator.")
        and name.split(".")[1] in MAY_IMPORT.keys() - MAY_IMPORT[parts[1]] - {parts[1]}
    ]
    assert wrong == []


def test_the_core_reaches_workloads_and_launchers_only_by_name():
    wrong = [
        f"{'.'.join(parts)} imports {name}"
        for parts, tree in sources()
        for name in imported(ast.walk(tree))
        if name.startswith(("orchestrator.workloads", "orchestrator.launch"))
        and parts[1] != name.split(".")[1]
        and not name.startswith("orchestrator.launch.torchrun")
    ]
    assert wrong == []


def test_workloads_are_single_device_code():
    names = [
        name for parts, tree in sources() if parts[1] == "workloads" for name in imported(ast.walk(tree))
    ]
    assert "torch" in names
    assert not [name for name in names if name.startswith("torch.distributed")]


def test_commands_start_without_torch_or_any_scheduler():
    commands = [f"orchestrator.cli.{parts[2]}" for parts, _ in sources() if parts[1] == "cli"]
    launchers = ["orchestrator.launch.local", "orchestrator.launch.slurm", "orchestrator.launch.ray_launcher"]
    assert heavy_after(*commands, *launchers) <= {"hydra", "omegaconf", "rich"}


@pytest.mark.parametrize(
    "module", ["orchestrator.cli.main", "orchestrator.node.agent", "orchestrator.node.keeper"]
)
def test_help_and_the_agent_need_only_the_standard_library(module):
    assert heavy_after(module) == set()


def test_ranks_import_torch_alone():
    assert heavy_after(
        "orchestrator.train.rank", "orchestrator.script.rank", "orchestrator.memory.attribution"
    ) == {"torch"}
