import pytest

from tests.manual.following import follow
from tests.tracking.bench import Bench


def test_a_compiled_app_and_its_twin_meet_the_apps_own_run_in_wandb(tmp_path):
    with Bench.open(tmp_path) as bench:
        assert {each.code for each in follow("docs/walkthrough-hydra.md", bench.site)} == {0}
        runs = {run.name: run for run in bench.server.runs().values()}
    own, compiled, twin = (
        runs.pop(name) for name in (None, *(f"train.py compile=True {n}" for n in ("script", "eager")))
    )
    assert runs == {}
    assert {(run.project, run.group) for run in (own, compiled, twin)} == {("my-app", compiled.group)}
    assert compiled.summary["peak_ratio"] == pytest.approx(0.51, abs=0.05)
    assert compiled.summary["memory/baseline_peak_bytes"] == twin.summary["peak_bytes"]
    assert compiled.summary["script/mse"] == own.summary["mse"]
    assert "charts/peak_against_eager_table" in compiled.summary
