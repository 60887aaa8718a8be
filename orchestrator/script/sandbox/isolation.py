"""A script's twin and its trials leave no trace outside their run folders.

They write into an overlay, and the kernel refuses what gets past it. The real run lists its outputs, so
that its twin, which comes after it, does not find them and resume.
"""

from __future__ import annotations

import atexit
import contextlib
import getpass
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from orchestrator.devices import device_of
from orchestrator.patches import Function, Patches
from orchestrator.record.event_types import Output, parse
from orchestrator.record.events import EventLog, EventReader
from orchestrator.record.folder import Attempt, Run
from orchestrator.script.sandbox import landlock
from orchestrator.script.sandbox.overlay import WRITING_FLAGS, Overlay, is_within

_SYSTEM = ("/dev", "/proc", "/sys")
_CACHE_VARIABLES = (
    *("XDG_CACHE_HOME", "TORCH_HOME", "TORCH_EXTENSIONS_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"),
    *("TORCHINDUCTOR_CACHE_DIR", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE"),
)
_MOST_OUTPUTS = 20_000
_UNGUARDED = (
    "This kernel has no Landlock, so files that native libraries or child processes write were not kept "
    "apart from the real run's. Those of Python, torch.save and safetensors were."
)


def list_outputs(attempt: Attempt, rank: int, is_training: Callable[[], bool]) -> None:
    """Record each path that this process creates, and each that it writes once it trains."""
    log, ignored = (
        EventLog(attempt.rank_file(rank, "outputs")),
        [str(attempt.run.dir), *_shared_folders(attempt)],
    )
    listed: set[tuple[str, bool]] = set()

    def writes(path: Any) -> Any:
        if isinstance(path, str | os.PathLike) and len(listed) < _MOST_OUTPUTS:
            folder, last = os.path.split(os.path.abspath(path))
            entry = (os.path.join(os.path.realpath(folder), last), is_training())
            is_cache = "__pycache__" in entry[0]
            if entry not in listed and not is_cache and not any(is_within(entry[0], f) for f in ignored):
                listed.add(entry)
                log.write(Output(path=entry[0], training=entry[1], new=not os.path.lexists(path)))
        return path

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and arguments[2] & WRITING_FLAGS and arguments[0] != str(log.path):
            path = arguments[0]
        elif event in ("os.mkdir", "os.rename", "os.symlink", "os.link"):
            path = arguments[event != "os.mkdir"]
        else:
            return
        with contextlib.suppress(OSError, ValueError, TypeError):  # the call itself will object
            writes(path)

    sys.addaudithook(audit)
    _route_native_files(Patches(), writes, lambda path: path)


def isolate(attempt: Attempt, note: Callable[[str], None]) -> None:
    """From now until the process ends, its exit handlers included."""
    run = attempt.run
    hidden, overwritten = _outputs_of_arms(run)
    shared = [str(run.dir), *_shared_folders(attempt)]
    for folder in shared:  # the kernel grants only what exists
        with contextlib.suppress(OSError):
            os.makedirs(folder, exist_ok=True)

    def on_read(path: str) -> None:
        if path in overwritten:
            note(
                f"The twin read {path}, which the real run had rewritten, so it may have started further on."
            )

    confine(str(run.dir / "files"), [*shared, _own_temporary_folder()], note, hidden).on_read = on_read


def confine(
    root: str, shared: Sequence[str], note: Callable[[str], None], hidden: Iterable[str] = ()
) -> Overlay:
    """For good: writes outside `shared` go under `root`, and wandb is off."""
    overlay, patches = Overlay(root, [*shared, *_SYSTEM], hidden), Patches()
    if not landlock.allow_writes_only_in([*shared, *_SYSTEM]):
        note(_UNGUARDED)
    overlay.install(patches)
    _route_native_files(patches, overlay.to_write, overlay.to_open)
    os.environ["WANDB_MODE"] = "disabled"
    patches.after_import("wandb", lambda wandb: patches.wrap(wandb, "init", _disabled))
    return overlay


def _outputs_of_arms(twin: Run) -> tuple[set[str], set[str]]:
    """What the real run made while it trained, and what it rewrote. Data that it prepared is neither."""
    events = [
        parse(Output, event)
        for arm in twin.manifest.arm_ids
        for file in twin.dir.with_name(arm).glob("attempt-*/rank*.outputs")
        for event in EventReader(file).new_events()
    ]
    new = {event.path for event in events if event.new}
    written = {event.path for event in events if event.training}
    hidden = new & written
    for folder in sorted(filter(os.path.isdir, new - hidden), key=len, reverse=True):
        if all(os.path.join(folder, entry) in hidden for entry in os.listdir(folder)):
            hidden.add(folder)
    return hidden, written - new


def _own_temporary_folder() -> str:
    """The usual one may hold the user's outputs too. Inductor's cache in it stays within reach."""
    cache, folder = _inductor_cache(), tempfile.mkdtemp(prefix="orchestrator-")
    os.symlink(cache, os.path.join(folder, os.path.basename(cache)))
    os.environ["TMPDIR"] = tempfile.tempdir = folder
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _inductor_cache() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        user = f"uid_{os.getuid()}"
    return os.path.join(tempfile.gettempdir(), f"torchinductor_{user}")


def _shared_folders(attempt: Attempt) -> Iterator[str]:
    """Devices, and the caches of downloads and kernels, unless the user works inside one."""
    yield from _SYSTEM
    caches = ["~/.cache", _inductor_cache(), *filter(None, map(os.environ.get, _CACHE_VARIABLES))]
    caches += device_of(attempt.spec).caches
    for folder in map(os.path.realpath, map(os.path.expanduser, caches)):
        if not is_within(str(Path.cwd()), folder):
            yield folder


def _route_native_files(patches: Patches, to_write: Function, to_read: Function) -> None:
    """The common writers and readers that open their files outside Python."""

    def route(owner: object, name: str, position: int, keyword: str, place: Function) -> None:
        def wrapper_of(original: Function) -> Function:
            def call(*args: Any, **kwargs: Any) -> Any:
                if keyword in kwargs:
                    kwargs[keyword] = place(kwargs[keyword])
                elif len(args) > position:
                    args = (*args[:position], place(args[position]), *args[position + 1 :])
                return original(*args, **kwargs)

            return call

        patches.wrap(owner, name, wrapper_of)

    def route_safetensors(safetensors: ModuleType) -> None:
        route(safetensors, "serialize_file", 1, "filename", to_write)

    for owner in (torch, torch.serialization):
        route(owner, "save", 1, "f", to_write)
        route(owner, "load", 0, "f", to_read)
    route(torch.jit, "save", 1, "f", to_write)
    route(torch.jit.RecursiveScriptModule, "save", 1, "f", to_write)
    route(torch.jit, "load", 0, "f", to_read)
    patches.after_import("pyarrow", lambda module: route(module, "memory_map", 0, "path", to_read))
    patches.after_import("safetensors", route_safetensors)
    patches.after_import(
        "safetensors.torch", lambda module: route(module, "safe_open", 0, "filename", to_read)
    )


def _disabled(init: Function) -> Function:
    return lambda *args, **kwargs: init(*args, **kwargs | {"mode": "disabled"})
