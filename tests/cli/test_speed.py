"""A slow loader and a slow rank, on real ranks."""

from tests.harness import TINY

SLOW_RANK = """
import time
from tiny import Tiny

class Slow(Tiny):
    def misbehave(self, phase):
        time.sleep(0.1 * (phase == self.phase))
"""
SLOW_LOADER = """
import time, torch
model = torch.nn.Linear(4, 4)
for batch in torch.utils.data.DataLoader(range(60), 5, collate_fn=lambda _: time.sleep(0.05) or torch.ones(5, 4)):
    model(batch).sum().backward()
"""


def found(run):
    return [(each["kind"], each["rank"], each["phase"]) for each in run["findings"]]


def test_a_rank_that_is_slow_in_backward_is_told_from_the_one_that_waits_there(site):
    (site.folder / "slow.py").write_text(SLOW_RANK)
    slow = ("workload.target=slow.py:Slow", "+workload.fault=slow", "+workload.phase=backward")
    run = site("run", *TINY, *slow, "steps=12", "--json").run
    assert found(run) == [("straggler", 1, "backward")]
    assert round(run["examples_per_second"] * run["step_seconds"]) == 16 and run["tokens_per_second"] is None


def test_a_scripts_slow_loader_is_named_with_its_workers(site):
    (site.folder / "train.py").write_text(SLOW_LOADER)
    run = site("run", "launcher.ranks_per_node=1", "--json", "--", "train.py").run
    assert found(run) == [("input_bound", None, "data")]
    assert "num_workers, which is 0" in run["findings"][0]["text"] and run["findings"][0]["share"] > 0.5
