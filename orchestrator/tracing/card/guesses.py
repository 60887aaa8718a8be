"""Where the job read a value that the emulated card does not have, and what it was given."""

from __future__ import annotations

import ctypes
import sys
import traceback
from pathlib import Path

from orchestrator.script.watch.internals import never_compiled, without_dynamo
from orchestrator.tracing.errors import caller

# In the order of `Guess` in recorder/values.h.
_ASSUMPTIONS = (
    "A number that depends on the weights was read at {}. The plan took a float as 1 and a count as 0, and "
    "holds if that changes no shape.",
    "A test of values that the plan does not have was read at {}. It took the way of a healthy run: every "
    "number is finite, `all` is true and `any` is false.",
    "A choice by scores, as among experts, was read at {}. The plan takes all to be evenly loaded.",
    "A mask that depends on the weights selects elements at {}. The plan takes half of them.",
    "The distinct values at {} depend on the weights. The plan takes all to be distinct.",
    "The gradient scaler at {} is taken never to skip a step.",
)
_OUR_LOOP = str(Path(__file__).parents[2] / "train")
_PLACES_NAMED = 4

made: dict[int, dict[str, None]] = {}


def _record(guess: int) -> None:
    place = caller(
        traceback.StackSummary.extract(traceback.walk_stack(sys._getframe(1)), lookup_lines=False)[::-1]
    )
    if not place.startswith(_OUR_LOOP):
        made.setdefault(guess, {})[place] = None


@ctypes.CFUNCTYPE(None, ctypes.c_int)
@never_compiled
def report(guess: int) -> None:
    without_dynamo(_record, guess)


def notes() -> list[str]:
    def listed(places: list[str]) -> str:
        more = len(places) - _PLACES_NAMED
        return ", ".join(places[:_PLACES_NAMED]) + f" and {more} more line(s)" * (more > 0)

    # The user's own lines first, before those of libraries.
    return [
        _ASSUMPTIONS[guess].format(listed(sorted(places, key=lambda place: "site-packages" in place)))
        for guess, places in made.items()
    ]


never_compiled(without_dynamo)
