"""A rank's process: its device, its monitor and the record of its error, around a workload or a script."""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import gc
import io
import mmap
import os
import pkgutil
import signal
import socket
import sys
import threading
from typing import TYPE_CHECKING, NoReturn

from orchestrator.devices import device_of
from orchestrator.errors import InputError
from orchestrator.memory.failure import record_error
from orchestrator.memory.meters import open_meter
from orchestrator.memory.monitor import Monitor
from orchestrator.record import snapshot
from orchestrator.record.beat import BeatWriter
from orchestrator.record.event_types import Done, Suspended
from orchestrator.record.events import EventLog
from orchestrator.record.folder import Attempt
from orchestrator.spec import Spec

if TYPE_CHECKING:
    import torch

STACK_SIGNAL = signal.SIGRTMIN + 4  # NCCL takes USR1, and schedulers USR2
_SECONDS_TO_CLEAN_UP = 30.0


def run_rank(attempt: Attempt, rank: int, shared_beat: mmap.mmap | None = None) -> int:
    spec, monitor = attempt.spec, None
    _offer_stacks(attempt, rank)
    log = EventLog(attempt.rank_file(rank, "jsonl"))
    beat = BeatWriter(shared_beat or attempt.rank_file(rank, "beat"))
    try:
        snapshot.activate(attempt.run.code_dir)
        import torch

        device = _claim_device(spec, beat)
        meter, note = open_meter(device, spec.memory.limit)
        monitor = Monitor(meter, log, beat)
        monitor.announce(torch.__version__, note)
        state = pkgutil.resolve_name(spec.job.runner)(attempt, rank, device, monitor)
        monitor.close()
    except BaseException as error:
        # At once and before any clean-up: peers are stuck in a collective until this process is gone.
        try:
            record_error(error, attempt, rank, log, beat, monitor)
        finally:
            _exit(1)
    if state == "done":
        beat.finish("exiting")  # the keeper has the last word, once threads and exit handlers are through
        if spec.job.is_main_program:
            return 0
    else:
        # We cut this work short, so its own clean-up may wait for what never comes.
        last = Suspended() if state == Suspended.name else Done()
        log.write(last)
        beat.finish(last.name)
        threading.Timer(_SECONDS_TO_CLEAN_UP, _exit, [0]).start()
    _run_exit_handlers()
    return _exit(0)


def _offer_stacks(attempt: Attempt, rank: int) -> None:
    """At a crash, and when the agent asks. Both work while the interpreter is stuck."""
    faulthandler.enable(2)
    stacks = os.open(attempt.rank_file(rank, "stack"), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    faulthandler.register(STACK_SIGNAL, stacks)


def _claim_device(spec: Spec, beat: BeatWriter) -> torch.device:
    """Before anything is allocated, or every rank would open a context on the first card."""
    import torch

    if not device_of(spec).is_card:
        return torch.device("cpu")
    index, found = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
    if index >= found or not torch.cuda.is_available():
        raise InputError(
            f"the job needs {spec.launcher.ranks_per_node} GPU(s) on {socket.gethostname()}, but torch "
            f"{torch.__version__} can use {found if torch.cuda.is_available() else 0}; "
            "run `orchestrator doctor`, or set device=cpu"
        )
    torch.cuda.set_device(index)
    beat.name_card(str(torch.cuda.get_device_properties(index).uuid))
    return torch.device("cuda", index)


def _run_exit_handlers() -> None:
    """What an orderly exit would do for the user's code. A forked rank cannot return to get one."""
    atexit._run_exitfuncs()
    for file in gc.get_objects():
        if type(file) in (io.TextIOWrapper, io.BufferedWriter):
            with contextlib.suppress(OSError, ValueError):
                file.flush()


def _exit(code: int) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()
    os._exit(code)
