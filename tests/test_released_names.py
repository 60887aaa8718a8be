"""Every dotted path that a run folder, a queued job, a site config or the manual of version 0.1 can hold."""

import dataclasses
import subprocess
import sys

import pytest

from orchestrator import plugins
from orchestrator.control.launchers import is_trusted, load_launcher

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
