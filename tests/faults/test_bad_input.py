"""Input that once ended in a traceback, a long wait or a lack of memory."""

import json
import shutil
import tracemalloc

import pytest

from orchestrator.cli.main import main
from orchestrator.config.cell import Invocation
from orchestrator.config.loading import load_cells
from orchestrator.errors import InputError
from tests.records import finish_run, make_runs


def multiplying(first, repeat):
    return f"a0: {first}\n" + "".join(f"a{n}: {repeat(n)}\n" for n in range(1, 9))


ALIASES = multiplying("&a0 [x]", lambda n: f"&a{n} [{','.join([f'*a{n - 1}'] * 9)}]")
INTERPOLATIONS = multiplying("x", lambda n: repr(f"${{a{n - 1}}}" * 9))


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    ("file", "text", "overrides"),
    [
        ("config.yaml", ALIASES, ()),
        ("config.yaml", "a: &a [*a]", ()),
        ("config.yaml", INTERPOLATIONS, ()),
        ("workload/mine.yaml", ALIASES, ("workload=mine",)),
        ("experiment/deep/mine.yaml", ALIASES, ("experiment=deep/mine",)),
    ],
)
def test_a_config_that_multiplies_is_refused(tmp_path, file, text, overrides):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text(text)
    with pytest.raises(InputError, match="repeat over 10,000 values"):
        load_cells(Invocation(overrides, config_dir=str(tmp_path)))


def test_aliases_in_their_usual_measure_work_beside_a_file_that_is_not_used(tmp_path):
    (tmp_path / "config.yaml").write_text("steps: &steps 7\nbaseline_steps: *steps\n")
    (tmp_path / "unused.yaml").write_text(ALIASES)
    assert load_cells(Invocation(config_dir=str(tmp_path)))[0][0].spec.baseline_steps == 7


@pytest.mark.parametrize("command", ["status", "explain", "logs", "cancel", "resume", "compare"])
def test_the_home_of_a_user_who_does_not_exist_is_just_a_missing_run(command, capsys):
    assert main([command, "~no-such-user/x"]) == 2
    assert "no run x" in capsys.readouterr().err


def test_logs_as_json_are_not_held_in_memory(tmp_path, monkeypatch):
    (run,) = map(finish_run, make_runs("runs"))
    text = 'a "line" with é and \\\n' * 1_500_000
    for rank in (0, 1):
        run.latest().rank_file(rank, "log").write_text(text)
    with (tmp_path / "out.json").open("w") as out:
        monkeypatch.setattr("sys.stdout", out)
        assert main(["logs", run.id, "--rank=0", "--attempt=1", "--node=0"]) == 0  # for its imports
        tracemalloc.start()
        assert main(["logs", run.id, "--json"]) == 0
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < len(text) / 2
    assert json.loads((tmp_path / "out.json").read_text())["logs"] == {"rank0": text, "rank1": text}


def replace_by_file(folder):
    shutil.rmtree(folder)
    folder.touch()


@pytest.mark.parametrize(
    "damage",
    [
        lambda run: (run.dir / "result.json").write_text('{"format": 99}'),
        lambda run: (run.dir / "attempt-1/attempt.json").write_text('{"changes": {"steps": "many"}}'),
        lambda run: (run.dir / "attempt-1/end.json").write_text('{"format": 99}'),
        lambda run: (run.dir / "wandb.json").write_text('{"format": 99}'),
        lambda run: replace_by_file(run.dir / "attempt-1"),
    ],
)
@pytest.mark.parametrize("command", ["status", "compare"])
def test_one_unreadable_run_costs_only_itself(damage, command, capsys):
    twin, arm = map(finish_run, make_runs("runs", {"compile__backend": "inductor"}))
    (twin.dir / "result.json").unlink()
    damage(twin)
    assert main([command, "--json"]) == 0
    assert (arm.id, "ok") in [
        (run["id"], run["status"]) for run in json.loads(capsys.readouterr().out)["runs"]
    ]
