"""Every dotted path that a run folder, a queued job, a site config or the manual of version 0.1 can hold."""

import dataclasses
import json
import re
import subprocess
import sys
import types

import pytest

from orchestrator import plugins, renamed
from orchestrator.control.launchers import is_trusted, load_launcher
from orchestrator.paths import package_dirs
from tests.harness import FIXTURES

LAUNCHERS = ["launch.local:LocalLauncher", "launch.slurm:SlurmLauncher", "launch.ray_launcher:RayLauncher"]
SETTINGS = [
    "launch.ray_settings:RaySettings",
    "launch.slurm_settings:SlurmSettings",
    *(
        f"workloads.settings:{name}Settings"
        for name in ("AlgoPerf", "Gpt", "HuggingFace", "RetainedInput", "Timm", "Torchvision", "Vit")
    ),
]
CALLABLES = [
    "train.ort:wrap",
    "workloads.base:ImageClassifier",
    "workloads.gpt:GptWorkload",
    "workloads.hugging_face:hugging_face_workload",
    "workloads.retained_input:RetainedInput",
    "workloads.retained_input:keeping_inputs",
    "workloads.timm_models:TimmClassifier",
    "workloads.vision:AlgoPerfResNet",
    "workloads.vision:TorchvisionClassifier",
    "workloads.vision:VisionTransformer",
    "recompute.apply:apply_plan",
    "recompute.planner:Planner",
    *(f"explain:diagnose_{source}" for source in ("figures", "file", "stream", "text")),
    # What a launcher of one's own is written against.
    "control.launchers:JobState",
    "control.launchers:Request",
    "control.site_checks:Check",
    "node.agent_process:AgentProcess",
    "node.recorder:record",
    "record.folder:Ending",
    "record.folder:Run",
    "cli.main:main",
]
PUBLIC = ["InputError", "LaunchError", "Plan", "PredictedOom", "Result", "Watch"]
PUBLIC += ["load", "monitor", "plan", "run", "sweep"]


@pytest.mark.parametrize("target", LAUNCHERS)
def test_a_launcher_loads_and_is_trusted(target):
    launcher = load_launcher(f"orchestrator.{target}")
    assert all(callable(getattr(launcher, name)) for name in ("prepare", "query", "cancel"))
    assert is_trusted(f"orchestrator.{target}")


@pytest.mark.parametrize("target", SETTINGS)
def test_settings_load(target):
    assert dataclasses.is_dataclass(plugins.load(f"orchestrator.{target}"))


@pytest.mark.parametrize("target", CALLABLES)
def test_a_name_loads_with_a_colon_or_a_dot(target):
    found = plugins.load(f"orchestrator.{target}")
    assert callable(found)
    assert plugins.load(f"orchestrator.{target.replace(':', '.')}") is found


@pytest.mark.parametrize("name", PUBLIC)
def test_no_module_hides_a_public_name(name):
    assert callable(plugins.load(f"orchestrator.{name}"))


# A batch script names the first. A job that was running through an upgrade starts the others as it goes on.
@pytest.mark.parametrize(
    ("module", "arguments", "words"),
    [
        ("launch.slurm_task", ["nowhere"], "SLURM_JOB_ID"),
        ("launch.ray_driver", ["job", "nowhere"], "not a run folder"),
        ("launch.local_queue", [], "not a run folder"),
        ("launch.ray_private", [], "not a run folder"),
        ("launch.preloading", ["--help"], "--nproc-per-node"),
        ("node.agent", ["attempt-1", "--node=0", "--host=h"], "not a run folder"),
        ("node.keeper", ["attempt-1"], "not a run folder"),
        ("predict.worker", ["nowhere"], "request.json"),
        ("tracking.worker", ["stream", "nowhere"], "not a run folder"),
    ],
)
def test_a_module_runs_as_far_as_reading_its_input(module, arguments, words, tmp_path):
    command = [sys.executable, "-P", "-m", f"orchestrator.{module}", *arguments]
    env = {"HOME": str(tmp_path), "WANDB_MODE": "disabled", "WANDB_ERROR_REPORTING": "false"}
    done = subprocess.run(command, cwd=tmp_path, env=env, input="nowhere", capture_output=True, text=True)
    assert words in done.stdout + done.stderr


# Parts of the two tracers that became one, and of the worker's protocol. Nothing does their job today.
WITHOUT_SUCCESSOR = {
    "predict.card": ["outside_allocator"],
    "predict.client": ["ANSWER"],
    "predict.collectives": ["simulated"],
    "predict.internals": ["DDP_PREPARATION", "local", "lone_rank"],
    "predict.operations": ["is_attention_without_dropout"],
    "predict.rehearsal": ["Rehearsal", "kernels_for"],
    "predict.worker": ["answer"],
    "recompute.cost": ["checked"],
    "recompute.internals": ["DATA_DEPENDENT_ERRORS", "running_node_number", "written_arguments"],
    "recompute.rehearsal": ["Rehearsal"],
    "recompute.timeline": ["storage_id"],
}


LIST_MISSING = """
import importlib, json, sys
for name, *names in map(str.split, sys.stdin):
    module = importlib.import_module(f"orchestrator.{name}")
    if missing := [each for each in names if not hasattr(module, each)]:
        print(json.dumps([name, missing]))
"""


def test_every_module_imports_with_the_names_that_it_had():
    names = (FIXTURES / "released-0.1/names.txt").read_text()
    output = subprocess.check_output([sys.executable, "-P", "-c", LIST_MISSING], input=names, text=True)
    assert dict(map(json.loads, output.splitlines())) == WITHOUT_SUCCESSOR


def test_an_old_name_is_the_same_object_as_the_new():
    from orchestrator.launch import slurm_commands
    from orchestrator.launch.slurm import commands
    from orchestrator.predict.replay import DeviceMemory
    from orchestrator.predict.room import Room
    from orchestrator.record.beat import Beat

    assert slurm_commands is commands and Room is DeviceMemory
    assert commands.__spec__.name == "orchestrator.launch.slurm.commands"
    assert Beat.last_words.fget(types.SimpleNamespace(error="its error")) == "its error"


def test_the_source_uses_no_old_module():
    old = re.compile(rf"orchestrator\.({'|'.join(map(re.escape, renamed.MODULES))})\b")
    files = [
        path
        for folder in package_dirs().values()
        for path in folder.rglob("*")
        if path.suffix in (".py", ".yaml")
    ]
    assert [found[0] for path in files if (found := old.search(path.read_text()))] == []
