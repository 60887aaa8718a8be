"""The monitor on every rank: it turns phase boundaries into records."""

from __future__ import annotations

import math
import os
import resource
import socket
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol, SupportsFloat

from orchestrator.memory.meters import host
from orchestrator.memory.meters.meter import Meter, Reading
from orchestrator.record.beat import BeatWriter
from orchestrator.record.event_types import Compile, Note, RankStart, Steps, Unfinished
from orchestrator.record.events import EventLog
from orchestrator.secrets import redact

COLD_STEPS = 2  # optimizer state appears in the first step, and DDP rebuilds its buckets in the second
SINGLY_RECORDED_STEPS = 32
RECORD_SECONDS = 1.0
_UNTIMED_PHASES = ("eval", "checkpoint")


class Compilation(Protocol):
    """The monitor's view of the compiler."""

    def take_report(self) -> dict[str, Any] | None:
        """Totals so far, if anything was compiled since the last call."""


class Probe(Protocol):
    """A closer look at memory, beside the meter."""

    def phase_ended(self, step: int, phase: str, reading: Reading) -> None: ...

    def step_ended(self, step: int, cold: bool) -> None: ...


@dataclass
class _Window:
    """Steps that share one record. Merging keeps every maximum."""

    phases: dict[str, list[int]] = field(default_factory=dict)
    seconds: list[float] = field(default_factory=list)
    step: int = 0
    cold: bool = False
    resident: int | None = None
    loss: SupportsFloat | None = None


class Monitor:
    """Call `begin_step`, then `phase` at every boundary, then `end_step`. It starts in phase `setup`."""

    def __init__(self, meter: Meter, log: EventLog, beat: BeatWriter) -> None:
        self.meter, self.log, self.beat = meter, log, beat
        self.compilation: Compilation | None = None
        self.probe: Probe | None = None
        self.wait_for_device: Callable[[], None] | None = None
        self.step = 0
        self.current_phase = "setup"
        self._steps_done, self._stride = 0, 1
        self._phases: dict[str, list[int]] = {}
        self._window = _Window()
        self._reading = Reading(0, 0)
        self._reserved_peak: int | None = None
        self._phase_began = self._step_began = self._recorded = time.perf_counter()
        self._eval_loss: float | None = None
        self._notes: set[str] = set()

    def announce(self, torch_version: str, note: str | None) -> None:
        """Write a rank's first event, and what `open_meter` had to say."""
        identity: dict[str, Any] = {"host": socket.gethostname(), "pid": os.getpid(), "torch": torch_version}
        self.log.write(RankStart(**identity, meter=self.meter.name, **self.meter.describe()))
        if note:
            self.note(note)

    def begin_step(self, step: int) -> None:
        """Begin a step, in phase `data`."""
        if self.current_phase == "setup":
            self._end_phase()
            self._record(_Window(self._phases, step=step - 1, cold=True))
            self._phases = {}
        self.step, self.current_phase = step, "data"
        self._phase_began = self._step_began = time.perf_counter()
        self.beat.mark(step, "data", self._reading.allocated, self._reading.peak)

    def phase(self, name: str) -> None:
        """End the current phase and begin this one."""
        if name != self.current_phase:
            if name in _UNTIMED_PHASES and self.wait_for_device:
                self.wait_for_device()  # or the step's queued kernels would count as this phase's time
            self._end_phase()
            self.current_phase = name
        self.beat.mark(self.step, name, self._reading.allocated, self._reading.peak)

    def end_step(self, loss: SupportsFloat | None = None) -> None:
        """End the step. `loss` is read only when a record is written, since that waits for the device."""
        self._end_phase(last=True)
        self._steps_done += 1
        compiled = self._record_compilation()
        cold = compiled or self._steps_done <= COLD_STEPS
        if self.probe:
            self.probe.step_ended(self.step, cold)
        if cold:
            self.flush()
        now, window = time.perf_counter(), self._window
        for name, (peak, end) in self._phases.items():
            _raise_maxima(window.phases, name, peak, end)
        self._phases = {}
        window.step, window.cold, window.loss = self.step, cold, loss
        window.resident = max(window.resident or 0, self._reading.allocated)
        window.seconds.append(now - self._step_began)
        self.beat.step_done(self.step, self._reading.allocated, self._reading.peak)
        is_due = self.step % self._stride == 0 or now - self._recorded >= 2 * RECORD_SECONDS
        if cold or self._steps_done <= SINGLY_RECORDED_STEPS or is_due:
            self.flush()
            # A power of two, so that ranks record at the same steps even where their clocks disagree.
            fitting = RECORD_SECONDS / max(statistics.fmean(window.seconds), 1e-6)
            self._stride = 2 ** max(0, round(math.log2(fitting)))

    def flush(self) -> None:
        """Write the steps that are waiting for their record."""
        window, self._window = self._window, _Window()
        if window.seconds:
            self._record(window)

    def close(self) -> None:
        """Write all that is left, with the part of a step that did not finish."""
        self._end_phase(last=True)
        cold = self._record_compilation() or self._steps_done < COLD_STEPS
        self.flush()
        self._record(_Window(self._phases, step=self.step, cold=cold), Unfinished)
        self._phases = {}

    def evaluated(self, loss: SupportsFloat) -> None:
        self._eval_loss = float(loss)

    def note(self, text: str) -> None:
        """Tell the user something about this run, once."""
        if text not in self._notes:
            self._notes.add(text)
            self.log.write(Note(text=redact(text)))

    def _end_phase(self, last: bool = False) -> None:
        # The reading that ends the last cold step begins the first steady one, from a fresh counter.
        compiling = self.compilation is not None and self._steps_done + last < COLD_STEPS
        self._reading = reading = self.meter.read(compiling)
        _raise_maxima(self._phases, self.current_phase, reading.peak, reading.allocated)
        if reading.reserved_peak is not None:
            self._reserved_peak = max(self._reserved_peak or 0, reading.reserved_peak)
        if self.probe:
            self.probe.phase_ended(self.step, self.current_phase, reading)
        now = time.perf_counter()
        if self.current_phase in _UNTIMED_PHASES:
            self._step_began += now - self._phase_began
        self._phase_began = now

    def _record_compilation(self) -> bool:
        report = self.compilation.take_report() if self.compilation else None
        if report:
            self.log.write(Compile(step=self.step, **report))
        return report is not None

    def _record(self, window: _Window, kind: type[Steps] = Steps) -> None:
        began = time.perf_counter()
        loss = None if window.loss is None else float(window.loss)
        if loss is not None and not math.isfinite(loss):
            self.note("The loss was not finite in some steps; it is recorded as null there.")
        if window.seconds:
            # On CUDA the host runs ahead. What it has just waited for the loss is time that the steps took.
            window.seconds[-1] += time.perf_counter() - began
        own, children = host.of_process(), host.HostMemory(*self.beat.children())
        host_bytes = own.resident + children.resident
        steps = kind(
            step=window.step,
            steps=len(window.seconds),
            cold=window.cold,
            phases=window.phases,
            resident_bytes=window.resident,
            reserved_peak_bytes=self._reserved_peak,
            retries=self._reading.retries,
            host_bytes=host_bytes,
            host_file_bytes=own.of_files + children.of_files,
            host_peak_bytes=max(host_bytes, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024),
            step_seconds=statistics.fmean(window.seconds) if window.seconds else None,
            loss=_finite(loss),
            eval_loss=_finite(self._eval_loss),
        )
        self.log.write(steps)
        self._reserved_peak, self._eval_loss, self._recorded = None, None, time.perf_counter()


def _raise_maxima(phases: dict[str, list[int]], name: str, peak: int, end: int) -> None:
    known = phases.setdefault(name, [peak, end])
    known[0], known[1] = max(known[0], peak), max(known[1], end)


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
