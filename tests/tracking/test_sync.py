"""Whatever the server does, `sync` and `status` deliver the rest, once."""

import importlib.util
import json
import shutil

import pytest

from orchestrator.control import delivery
from orchestrator.record.folder import Ending
from orchestrator.tracking import state
from orchestrator.tracking.related import RelatedRuns
from tests.harness import wait_for
from tests.records import FakeRank, finish_run, make_runs
from tests.tracking.bench import steps


def outcomes(outcome):
    return [run["outcome"] for run in outcome.runs]


@pytest.mark.parametrize("fault", ["slow", 429, 400])
def test_a_server_that_fails_midway_gets_the_rest_later(bench, fault):
    [run] = make_runs(bench.out, {"steps": 6})
    with bench.recording(run):
        ranks = [FakeRank(run.latest(), rank).steps([1, 2, 3]) for rank in (0, 1)]
        wait_for(lambda: steps(bench.server.run(run.id)) == [0, 1, 2, 3])
        if fault == 400:
            assert bench.site("sync", "--json").run["reason"] == "its job is streaming it"
        bench.server.behave(fault)
        for rank in ranks:
            rank.steps([4, 5, 6]).finish()
        run.latest().end()
    assert state.read(run).problem and not bench.wandb_processes()
    bench.server.behave("ok")
    assert outcomes(bench.site("sync", "--json")) == ["delivered"]
    received = bench.server.run(run.id)
    assert (steps(received), received.exit_code, received.summary["status"]) == (list(range(7)), 0, "ok")


@pytest.mark.parametrize(("fault", "kept"), [("keep 4", 4), ("no summary", 5)])
def test_a_summary_out_of_step_with_the_rows_causes_no_gap_or_duplicate(bench, fault, kept):
    [run] = make_runs(bench.out, {"steps": 4})
    bench.server.behave(fault)
    assert steps(bench.stream(finish_run(run))) == list(range(kept))
    bench.server.behave("ok")
    state.update(run, edition=None)
    assert bench.site("sync").code == 0
    assert steps(bench.server.run(run.id)) == list(range(5))


def test_the_next_run_of_a_job_does_not_wait_out_the_same_server(bench):
    twin, arm = make_runs(bench.out, {"steps": 2, "compile__backend": "inductor"})
    state.give_up(twin, state.NO_ANSWER)
    with bench.recording(finish_run(arm)):
        wait_for(lambda: steps(bench.server.run(arm.id)))
        bench.server.behave(429)
    assert "just failed another run" in state.read(arm).problem


def test_two_syncs_at_once_deliver_from_the_records_alone(bench):
    twin, arm = make_runs(bench.out, {"steps": 3, "compile__backend": "inductor"})
    finish_run(twin)
    FakeRank(arm.latest(), 1).steps([1, 2])
    arm.latest().end(Ending("lost", "its node went away"))
    both = [bench.site.start("sync", arm.id, env={"WANDB_MODE": "offline"}) for _ in range(2)]
    for outcome in map(bench.site.finish, both):
        assert outcome.code == 0 and f"/team/orchestrator/runs/{arm.id}" in outcome.stdout
    received = bench.server.run(arm.id)
    assert (steps(received), received.exit_code, len(received.alerts), received.openings) == (
        [0, 1, 2],
        1,
        1,
        1,
    )
    assert steps(bench.server.run(twin.id)) == [0, 1, 2, 3]

    requests = len(bench.server.entries())
    assert outcomes(bench.site("sync", "--json")) == ["current", "current"]
    assert len(bench.server.entries()) == requests

    copy = shutil.copytree(arm.dir, bench.site.folder / "copy", ignore=shutil.ignore_patterns("wandb*"))
    assert bench.site("sync", copy).code == 0
    assert (steps(again := bench.server.run(arm.id)), len(again.alerts)) == ([0, 1, 2], 1)


def test_an_offline_run_can_be_synced_while_it_runs_and_again_at_its_end(bench):
    [run] = make_runs(bench.out, {"steps": 4})
    with bench.recording(run, WANDB_MODE="offline"):
        ranks = [FakeRank(run.latest(), rank).steps([1, 2]) for rank in (0, 1)]
        wait_for(lambda: state.read(run).project)
        assert outcomes(bench.site("sync", "--json")) == ["delivered"]
        assert (steps(so_far := bench.server.run(run.id)), so_far.exit_code) == ([0, 1, 2], None)
        for rank in ranks:
            rank.steps([3, 4]).finish()
        run.latest().end()
    assert outcomes(bench.site("sync", "--json")) == ["delivered"]
    assert (steps(received := bench.server.run(run.id)), received.exit_code) == ([0, 1, 2, 3, 4], 0)


def test_status_closes_the_run_of_a_killed_recorder_but_not_from_a_copy(bench):
    """https://github.com/wandb/wandb/issues/6779"""
    [run] = make_runs(bench.out, {"steps": 9})
    with bench.recording(run) as recorder:
        ranks = [FakeRank(run.latest(), rank).steps([1, 2]) for rank in (0, 1)]
        wait_for(lambda: steps(bench.server.run(run.id)) == [0, 1, 2])
        bench.site.execute("kill", "-KILL", recorder)
        wait_for(lambda: not bench.wandb_processes())
    for rank in ranks:
        rank.steps([3])
    run.latest().end(Ending("killed", "the recorder was killed by SIGKILL"))
    assert bench.site("status", shutil.copytree(run.dir, bench.site.folder / "copy")).code == 0
    assert bench.server.run(run.id).exit_code is None

    assert bench.site("status", "--json").run["status"] == "killed"
    received = bench.server.run(run.id)
    assert (steps(received), received.exit_code, received.tags) == ([0, 1, 2, 3], 1, ["baseline", "killed"])
    assert "SIGKILL" in received.summary["failure/message"] and "SIGKILL" in received.alerts[0]["text"]
    assert f"/runs/{run.id}" in bench.site("status", run.id).stdout
    assert bench.server.run(run.id).openings == 2


@pytest.fixture
def tried(monkeypatch):
    """The runs that `status` would deliver. No wandb process starts."""
    for name, value in {"API_KEY": "k" * 40, "BASE_URL": "http://127.0.0.1:9", "MODE": "online"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    tried = []
    monkeypatch.setattr(delivery, "deliver", lambda runs, _: tried.append(runs) or ())
    return tried


def test_status_completes_an_arm_whose_baseline_ended_out_of_its_sight(tmp_path, tried):
    twin, arm = make_runs(tmp_path, {"steps": 2, "compile__backend": "inductor"})
    state.claim(finish_run(arm), "online")
    state.update(arm, edition=RelatedRuns.of(arm).edition)
    delivery.close_abandoned([twin, arm])
    assert not tried
    delivery.close_abandoned([finish_run(twin), arm])
    assert tried == [[arm]]
    state.update(arm, edition=RelatedRuns.of(arm).edition)
    delivery.close_abandoned([twin, arm])
    assert tried == [[arm]] and state.read(arm).settled


def test_status_does_not_try_a_failing_server_every_time(tmp_path, tried):
    [run] = make_runs(tmp_path)
    state.claim(finish_run(run), "online")
    state.give_up(run, state.NO_ANSWER)
    delivery.close_abandoned([run])
    assert not tried
    state.update(run, problem_time=0.0)
    delivery.close_abandoned([run])
    assert tried == [[run]]


def test_sync_says_what_it_cannot_do(bench):
    assert "no runs" in bench.site("sync").stdout
    private, _queued, done = make_runs(bench.out, {"wandb__mode": "disabled"}, {"seed": 1}, {"seed": 2})
    finish_run(private)
    finish_run(done)
    no_key = bench.site("sync", env={"WANDB_API_KEY": ""})
    assert no_key.code == 2 and "wandb login" in no_key.stderr
    assert "WANDB_MODE" in bench.site("sync", env={"WANDB_MODE": "disabled"}).stderr
    bench.server.behave(401)
    refused = bench.site("sync", "--json")
    assert (refused.code, outcomes(refused)) == (1, ["skipped", "skipped", "failed"])


def test_a_saved_view_puts_the_baseline_on_the_memory_chart(bench):
    if not importlib.util.find_spec("wandb_workspaces"):
        pytest.skip("wandb-workspaces is not installed")
    twin, arm = make_runs(bench.out, {"steps": 3, "compile__backend": "inductor"})
    finish_run(twin)
    finish_run(arm)
    [url] = bench.site("sync", "--workspace", "--json").json["views"]
    assert "/team/orchestrator?nw=" in url
    [saved] = [entry["body"] for entry in bench.server.entries() if entry["op"] == "UpsertView2"]
    sections = json.loads(saved["spec"])["section"]["panelBankConfig"]["sections"]
    charts = [panel["config"]["metrics"] for section in sections for panel in section["panels"]]
    assert ["memory/worst/peak_bytes", "memory/baseline_peak_bytes"] in charts
    empty = [chart for chart in charts if not set(chart) & set(bench.server.run(arm.id).summary)]
    assert empty == [chart for chart in charts if chart[0].startswith("gpu/")]  # this run had no card
