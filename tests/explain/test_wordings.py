import json
from pathlib import Path

import pytest

from orchestrator.explain import diagnose_file, diagnose_text
from tests.explain.samples import FIGURES, MESSAGES, assert_says, prefixed, steps, wrapped

LOGS = Path(__file__).parent / "logs"
EXPECTED = json.loads((LOGS / "expected.json").read_text())
OOMS = [(text, stated) for text, stated in MESSAGES if stated["kind"] not in ("killed", "none")]
each_message = pytest.mark.parametrize(("text", "stated"), MESSAGES, ids=[text[-50:] for text, _ in MESSAGES])


@pytest.mark.parametrize("name", sorted(path.name for path in LOGS.glob("*.log")))
def test_sample_logs(name):
    assert_says(diagnose_file(LOGS / name), EXPECTED[name])


@each_message
def test_reads_what_is_stated_and_nothing_else(text, stated):
    diagnosis = diagnose_text(f"{steps(1, 2)}{text}\n")
    assert_says(diagnosis, dict.fromkeys(FIGURES) | stated)
    assert diagnosis.oom == (stated["kind"] not in ("killed", "none"))
    assert diagnosis.summary
    assert diagnosis.advice


@each_message
def test_wrapping_changes_nothing(text, stated):
    for width in (23, 27, 40, 80):
        for prefix in ("", " 3: ", "2026-03-02T10:00:00.123Z (Worker pid=7) "):
            log = prefixed(wrapped(f"{steps(1, 2)}{text}", width), prefix)
            assert_says(diagnose_text(log), dict.fromkeys(FIGURES) | stated)


@pytest.mark.parametrize(("text", "stated"), OOMS, ids=[text[-50:] for text, _ in OOMS])
def test_an_oom_is_found_far_from_either_end(text, stated):
    noise = ("#" * 999 + "\n") * 80
    diagnosis = diagnose_text(f"{noise}{text}\n{noise * 3}")
    assert_says(diagnosis, stated)
    assert 80 < diagnosis.line <= 81 + text.count("\n")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("vllm_kv_cache.log", "Raise gpu_memory_utilization"),
        ("vllm_free_memory.log", "Lower gpu_memory_utilization"),
        ("xla_hbm_figures.log", ": 9.50 GiB more"),
        ("pinned_host.log", "Turn pinning off"),
        ("pinned_host_xla.log", "pinned (page-locked) host memory"),
        ("batch_finder_zero.log", "every size down to 1"),
    ],
)
def test_another_programs_advice_names_its_own_settings(name, words):
    advice = diagnose_file(LOGS / name).advice
    assert words in advice
    assert "recompute=" not in advice
