"""Gather what each process printed into one text that no line break can disturb."""

from __future__ import annotations

import itertools
import re
import string
from bisect import bisect_left, bisect_right
from collections.abc import Sequence

from orchestrator.explain.lines import Line

_DROPPED = bytes(set(range(256)) - set(f"{string.ascii_letters}{string.digits}.,:;()>=_/+-~".encode()))
_LOWER = bytes(range(256)).lower()
_BETWEEN_NUMBERS = re.compile(r"(?<=\d)\s(?=\s{0,8}\d)")
_FRAME = re.compile(r'\s*File "')
_FRESH_START = re.compile(r'\s*(?:Traceback \(|File "|(?:[a-z_]\w*\.)*[A-Z]\w*(?:Error|Exception)(?::|$))')
_CUT_NAME = re.compile(r"[a-z_]+(?:\.\w*)+")
_NEIGHBOURS = 4
_LEAD_CHARS = 300


def condense(text: str) -> str:
    """Lower case, with no spaces or quotes. Two numbers stay two."""
    return _BETWEEN_NUMBERS.sub("~", text).encode("ascii", "ignore").translate(_LOWER, _DROPPED).decode()


class ProcessOutput:
    """One process's lines. A row counts lines in this output; an offset counts characters in `dense`."""

    def __init__(self, lines: Sequence[Line], positions: Sequence[int]) -> None:
        self.lines = lines
        self.positions = positions
        pieces = [condense(line.text) for line in lines]
        self.dense = "".join(pieces)
        self.offsets = [0, *itertools.accumulate(map(len, pieces))]

    def row_at(self, offset: int) -> int:
        return bisect_right(self.offsets, offset, hi=len(self.lines)) - 1

    def continues(self, row: int) -> bool:
        """Whether this row looks like the rest of a wrapped line."""
        if not 0 < row < len(self.lines):
            return False
        if _FRESH_START.match(self.lines[row].text) and not _CUT_NAME.fullmatch(self.lines[row - 1].text):
            return False
        return self._rows_as_wide(row - 1) >= 2 and not self._repeats(row - 1)

    def first_row(self, row: int) -> int:
        """Where the line that this row belongs to began, before it was wrapped."""
        first = row
        while self.offsets[row] - self.offsets[first] < _LEAD_CHARS and self.continues(first):
            first -= 1
        return first

    def rank_at(self, row: int) -> int | None:
        ranks = (self.lines[earlier].rank for earlier in range(row, self.first_row(row) - 1, -1))
        return next((rank for rank in ranks if rank is not None), None)

    def is_source_code(self, row: int) -> bool:
        """Whether this row is the line of code that a traceback shows under a frame."""
        return (
            row > 0
            and self.lines[row].text.startswith("  ")
            and bool(_FRAME.match(self.lines[self.first_row(row - 1)].text))
            and not _FRESH_START.match(self.lines[row].text)
        )

    def quote(self, start: int, end: int) -> tuple[str, str, str]:
        """A span of `dense` as it was printed, with what stands before and after it on its line."""
        first, last = self.row_at(start), self.row_at(end - 1)
        left, right = self._column(first, start + 1) - 1, self._column(last, end)
        lead = (
            "".join(map(self._unwrapped, range(self.first_row(first), first))) + self.lines[first].text[:left]
        )
        span = ("".join(map(self._unwrapped, range(first, last))) + self.lines[last].text[:right])[left:]
        trail = self.lines[last].text[right:]
        while len(trail) < _LEAD_CHARS and self.continues(last := last + 1):
            trail += self.lines[last].text
        return lead[-_LEAD_CHARS:], span, trail[:_LEAD_CHARS]

    def _repeats(self, row: int) -> bool:
        """Lines from one format string are equally wide too, but they also begin alike."""
        if row == 0 or self.lines[row].number == self.lines[row - 1].number:
            return False
        return len({re.sub(r"\d", "0", line.text[:8]) for line in self.lines[row - 1 : row + 1]}) == 1

    def _column(self, row: int, offset: int) -> int:
        text, wanted = self.lines[row].text, offset - self.offsets[row]
        return bisect_left(range(len(text)), wanted, key=lambda column: len(condense(text[:column])))

    def _unwrapped(self, row: int) -> str:
        return self.lines[row].text + ("" if self._rows_as_wide(row) else " ")

    def _rows_as_wide(self, row: int) -> int:
        """How many rows nearby fill the same width as this one; 0 if any is wider."""
        width = self.lines[row].width
        widths = [line.width for line in self.lines[max(row - _NEIGHBOURS, 0) : row + _NEIGHBOURS + 1]]
        # A terminal may trim the space at which it wraps.
        return 0 if max(widths) > width + 1 else sum(other >= width - 1 for other in widths)


def split_by_process(lines: Sequence[Line]) -> list[ProcessOutput]:
    """A line that lacks the inner labels of an earlier one goes with it, since a wrap repeats no prefix."""
    positions: dict[object, list[int]] = {}
    latest: dict[tuple[str, ...], object] = {}
    for position, line in enumerate(lines):
        process = latest.get(line.labels, line.labels) if line.rank is None else line.rank
        for depth in range(len(line.labels)):
            latest[line.labels[:depth]] = process
        positions.setdefault(process, []).append(position)
    return [ProcessOutput([lines[position] for position in own], own) for own in positions.values()]
