import socket
import subprocess
from pathlib import Path

import pytest
from torch.distributed.run import config_from_args, parse_args

from orchestrator.launch import torchrun
from orchestrator.node import network, oom_killer
from tests.records import make_runs, make_spec


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_torchrun_reads_the_command_as_meant(tmp_path, device):
    (run,) = make_runs(tmp_path / "a b'$x", {"device": device, "launcher__nodes": 3, "batch_size": 6})
    parsed = parse_args(torchrun.command(run.latest(), 2, "n1", 4242)[4:])
    assert (parsed.nnodes, parsed.nproc_per_node, parsed.node_rank, parsed.master_port) == ("3", "2", 2, 4242)
    assert (parsed.max_restarts, parsed.training_script_args[-1]) == (0, str(run.latest().dir))
    assert parsed.run_path == (device == "cpu")


def test_a_cold_compile_has_every_cache_in_the_empty_folder():
    warm = {"TORCHINDUCTOR_CACHE_DIR": "/warm", "TMPDIR": "/warm"}
    env = torchrun.environment(make_spec("runs", compile__cold=True), warm, Path("/empty"))
    assert {env[name] for name in (*warm, "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")} == {"/empty"}
    assert torchrun.environment(make_spec("runs"), warm, Path("/empty"))["TMPDIR"] == "/warm"


def test_expandable_segments_join_the_users_allocator_settings_in_one_variable():
    inherited = {"PYTORCH_ALLOC_CONF": "max_split_size_mb:64,expandable_segments:False"}
    env = torchrun.environment(make_spec("runs", memory__expandable_segments=True), inherited, Path())
    assert env["PYTORCH_CUDA_ALLOC_CONF"] == "max_split_size_mb:64,expandable_segments:True"
    assert "PYTORCH_ALLOC_CONF" not in env


def test_ranks_of_a_workload_never_get_the_keys():
    env = torchrun.environment(make_spec("runs"), {"WANDB_API_KEY": "k", "RAY_AUTH_TOKEN": "t"}, Path())
    assert not {"WANDB_API_KEY", "RAY_AUTH_TOKEN"} & env.keys()


@pytest.mark.parametrize(
    ("membership", "counters"),
    [("0::/job", "job/memory.events"), ("4:cpu:/x\n3:memory:/job", "memory/job/memory.oom_control")],
)
def test_oom_kills_are_counted_under_both_cgroup_versions(tmp_path, membership, counters):
    for name, text in (("self/cgroup", membership), (counters, "oom_kill_disable 0\noom 5\noom_kill 2\n")):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert oom_killer.kills_in_our_cgroup(tmp_path, tmp_path) == 2


def test_torchrun_waits_for_a_late_node_longer_than_the_recorder(tmp_path):
    (run,) = make_runs(tmp_path, {"launcher__nodes": 2})
    config = config_from_args(parse_args(torchrun.command(run.latest(), 0, "n1", 4242)[4:]))[0]
    assert int(config.rdzv_configs["timeout"]) > 3 * run.spec.hang_timeout


def test_the_interface_and_the_address_can_be_chosen():
    spec = make_spec("runs", launcher__network_interface="lo")
    env = torchrun.environment(spec, {"GLOO_SOCKET_IFNAME": "eth0"}, Path())
    assert (env["GLOO_SOCKET_IFNAME"], env["NCCL_SOCKET_IFNAME"]) == ("lo", "=lo")
    assert network.rendezvous_host(spec.launcher, "n1") == "127.0.0.1"
    named = spec.changed({"launcher.rendezvous_host": "{host}-ib"})
    assert network.rendezvous_host(named.launcher, "n1") == f"{socket.gethostname()}-ib"


@pytest.mark.parametrize("outlives_it", [True, False])
def test_a_counted_oom_kill_is_no_proof_against_a_process_that_outlived_it(monkeypatch, outlives_it):
    kills = [4]
    monkeypatch.setattr(oom_killer, "kills_in_our_cgroup", lambda: kills[0])
    with subprocess.Popen(["sleep", "60"]) as process:
        watch = oom_killer.OomWatch(process.pid)
        kills[0] += 1
        if outlives_it:
            watch.look()
        process.kill()
        watch.look()
    assert (watch.proof() is None) == outlives_it
