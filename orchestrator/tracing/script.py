"""Traces an unchanged script: a forked process for rank 0, and one for each rank that it turns out to need."""

from __future__ import annotations

import os
import pickle
import signal
import tempfile
import time
import traceback
from pathlib import Path

import torch._dynamo  # noqa: F401  # once, for all the processes that we fork

from orchestrator import processes
from orchestrator.errors import InputError, UntraceableError
from orchestrator.recompute.plan import RecomputePlan
from orchestrator.spec import Spec
from orchestrator.tracing import errors, script_rank
from orchestrator.tracing.peers import Mailbox
from orchestrator.tracing.trace import Engine, Trace

_MOST_RANKS = 16
_POLL_SECONDS = 0.02


class ScriptSource:
    has_fixed_shapes = True

    def __init__(self, steps: int, engine: Engine, folder: Path) -> None:
        self._steps, self._engine, self._folder = steps, engine, folder
        self._even_batches: str | None = None

    def traces(self, spec: Spec, recompute: RecomputePlan | None = None) -> list[Trace]:
        """Ranks that send each other messages, as a pipeline's stages do, differ. They run side by side."""
        with tempfile.TemporaryDirectory(dir=self._folder, ignore_cleanup_errors=True) as name:
            try:
                traces = self._run_ranks(
                    spec.changed({"read_ahead": 0}) if self._even_batches else spec, Path(name)
                )
            finally:
                processes.end_descendants()
        for trace in traces:
            trace.even_batches = self._even_batches = self._even_batches or trace.even_batches
        return traces

    def _run_ranks(self, spec: Spec, folder: Path) -> list[Trace]:
        mailbox, deadline = Mailbox(folder), time.monotonic() + spec.plan_timeout
        running: dict[int, int] = {}
        traces: list[Trace] = []
        seen: set[int] = set()
        mailbox.want(0)
        while (wanted := mailbox.wanted() - seen) or running:
            for rank in sorted(wanted):
                seen.add(rank)
                # One real card has no room for a second rank.
                if len(seen) <= (1 if self._engine == "card" else _MOST_RANKS):
                    running[rank] = self._start(spec, rank, folder)
                else:
                    mailbox.close(rank)
            for rank, pid in list(running.items()):
                ended, status = os.waitpid(pid, os.WNOHANG)
                if ended:
                    del running[rank]
                    traces.append(_outcome(folder, rank, os.waitstatus_to_exitcode(status)))
                    mailbox.close(rank)
            if running and time.monotonic() > deadline:
                raise _too_slow(spec, folder, *min(running.items()))
            time.sleep(_POLL_SECONDS)
        traces.sort(key=lambda trace: trace.rank)
        if len(traces) < len(seen):
            traces[0].note(
                f"Only {len(traces)} of the ranks that exchange messages were traced. Others may need more."
            )
        return traces

    def _start(self, spec: Spec, rank: int, folder: Path) -> int:
        parent = os.getpid()
        if pid := os.fork():
            return pid
        try:
            processes.die_with_parent(signal.SIGKILL, parent)
            log = os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
            for stream in (1, 2):
                os.dup2(log, stream)

            def answer(outcome: Trace | InputError) -> None:
                (folder / f"{rank}.trace").write_bytes(pickle.dumps(outcome))
                os._exit(0)  # at once: a script's clean-up may save a model, or wait for a peer

            script_rank.trace(spec, rank, self._steps, self._engine, folder, answer)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)


def _outcome(folder: Path, rank: int, status: int) -> Trace:
    if not (file := folder / f"{rank}.trace").exists():
        raise errors.crash(status, (folder / f"{rank}.log").read_text(errors="replace"))
    outcome: Trace | InputError = pickle.loads(file.read_bytes())  # our own child wrote it
    if isinstance(outcome, InputError):
        raise outcome
    return outcome


def _too_slow(spec: Spec, folder: Path, rank: int, pid: int) -> UntraceableError:
    processes.send(pid, script_rank.STACK_SIGNAL)
    time.sleep(0.2)
    place = errors.dumped_caller((folder / f"{rank}.log").read_text(errors="replace"))
    return UntraceableError.at(
        place, f"the script was still there after plan_timeout={spec.plan_timeout:g} seconds; raise that"
    )
