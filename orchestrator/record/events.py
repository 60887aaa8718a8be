"""Append-only JSON Lines. A torn last line is normal, and a damaged line costs only itself."""

from __future__ import annotations

import json
import os
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from orchestrator.record.event_types import TypedEvent

Event = dict[str, Any]

_BACKLOG = 10_000
_LONGEST_LINE = 16 * 2**20


class EventLog:
    """A full disk never stops the writer: events wait in memory until there is room again."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._waiting: deque[bytes] = deque(maxlen=_BACKLOG)

    def write(self, event: TypedEvent) -> None:
        self.append(event.name, **vars(event) | {"time": event.time or time.time()})

    def append(self, event: str, **fields: Any) -> None:
        self._waiting.append(json.dumps({"event": event, "time": time.time(), **fields}).encode() + b"\n")
        try:
            # Closed each time, because NFS shows other hosts only what was closed.
            with open(self.path, "ab", buffering=0) as file:
                while self._waiting:
                    written = file.write(self._waiting[0])
                    self._waiting[0] = self._waiting[0][written:]
                    if not self._waiting[0]:
                        self._waiting.popleft()
        except OSError:
            return


class EventReader:
    """Reads a log while it grows. Each call gives the events that are new."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._offset = 0

    def new_events(self) -> Iterator[Event]:
        try:
            descriptor = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
        except OSError:
            return
        with open(descriptor, "rb") as file:
            if os.fstat(descriptor).st_size <= self._offset:
                return
            file.seek(self._offset)
            while (line := file.readline(_LONGEST_LINE)).endswith(b"\n") or len(line) == _LONGEST_LINE:
                self._offset += len(line)
                if event := _parse(line):
                    yield event


def _parse(line: bytes) -> Event | None:
    # After a torn line the next event follows on the same one.
    for candidate in (line, line[line.rfind(b'{"event"') :]):
        try:
            event = json.loads(candidate, parse_constant=lambda _: None)
        except (ValueError, RecursionError):
            continue
        if isinstance(event, dict) and isinstance(event.get("event"), str):
            return event
    return None
