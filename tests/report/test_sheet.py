import csv
import dataclasses
import io

import pytest

from orchestrator.analysis import store
from orchestrator.report.sheet import write_csv
from tests.records import MIB, finish_run, make_runs


def rows_of(results):
    stream = io.StringIO()
    write_csv(stream, results)
    return list(csv.DictReader(io.StringIO(stream.getvalue(), newline="")))


@pytest.fixture
def results(tmp_path):
    runs = make_runs(tmp_path, {"compile__name": "inductor", "compile__backend": "inductor"})
    return [store.load(finish_run(run)) for run in runs]


def test_a_row_has_plain_figures_and_leaves_the_unmeasured_empty(results):
    twin, arm = rows_of(results)
    assert (arm["id"], arm["baseline_id"], arm["status"]) == (results[1].id, twin["id"], "ok")
    assert (int(arm["peak_bytes"]), int(arm["forward_end_bytes"])) == (80 * MIB, 55 * MIB)
    assert (arm["peak_ratio"], twin["peak_ratio"], arm["reserved_peak_bytes"]) == ("1.0", "", "")
    assert (arm["config.compile.name"], twin["is_baseline"]) == ("inductor", "true")


@pytest.mark.parametrize("text", ["=1+1", "+SUM(A1)", "-2+3", "@cmd", "\t=1", " =1", "\n=1", "\uff1d1"])
def test_a_formula_stays_text(results, text):
    hostile = dataclasses.replace(results[0], device_name=text, overrides=(text,), config={"note": text})
    (row,) = rows_of([hostile])
    assert row["device_name"] == row["overrides"] == row["config.note"] == f"'{text}"


@pytest.mark.parametrize("text", ['a,"b"\nc', "x;=1", "größe 数"])
def test_other_text_and_negative_numbers_are_unchanged(results, text):
    (row,) = rows_of([dataclasses.replace(results[0], device_name=text, final_loss=-0.5)])
    assert (row["device_name"], row["final_loss"]) == (text, "-0.5")
