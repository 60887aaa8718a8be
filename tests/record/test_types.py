"""Typed events, and the typed mappings of a result."""

import dataclasses

import pytest

from orchestrator import schema
from orchestrator.predict.plan import Fix
from orchestrator.record import result
from orchestrator.record.attribution import Attribution, Moment
from orchestrator.record.event_types import Compile, Error, Events, Exit, parse
from orchestrator.record.events import EventLog, EventReader
from orchestrator.spec import Spec


def names(kind):
    return {field.name for field in dataclasses.fields(kind)}


def test_an_event_comes_back_as_it_was_written(tmp_path):
    log, written = EventLog(tmp_path / "log"), Exit(time=5.0, code=-9, oom_proof="counted")
    log.write(written)
    events = Events({event["event"]: event for event in EventReader(log.path).new_events()})
    assert events.has(Exit) and events.latest(Exit) == written
    assert not events.has(Error) and events.latest(Error) == Error()


def test_a_damaged_or_unknown_field_costs_only_itself():
    data = {"graphs": 2, "seconds": "long", "break_reasons": None, "of_a_later_version": 1}
    assert parse(Compile, data) == Compile(graphs=2)


def test_an_error_has_only_the_fields_of_a_failure():
    assert names(Error) - names(result.Failure) == {"time"}


@pytest.mark.parametrize(
    ("mapping", "source"),
    [
        (result.FixDict, Fix),
        (result.ConfigDict, Spec),
        (result.AttributionDict, Attribution),
        (result.MomentDict, Moment),
    ],
)
def test_a_typed_mapping_has_the_keys_of_its_dataclass(mapping, source):
    assert mapping.__annotations__.keys() - {"script_config"} == names(source)


def test_a_saved_result_keeps_keys_that_this_version_lacks():
    data = {"config": {"steps": 3, "mine": 1}, "fixes": [{"why": "it fits", "later": True}]}
    loaded = schema.load(result.Result, data)
    assert (loaded.config, loaded.fixes) == (data["config"], tuple(data["fixes"]))
