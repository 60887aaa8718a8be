"""What keeps a script that is being planned from changing a file, or reaching a tracker or a network."""

from __future__ import annotations

import ctypes
import fcntl
import os
import platform
import socket
import struct
import tempfile
from collections.abc import Callable
from pathlib import Path

from orchestrator.paths import cache_dir

_NEW_USERS, _NEW_NETWORK = 0x10000000, 0x40000000
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1
_SET_SECCOMP, _FILTER, _NO_NEW_PRIVILEGES = 22, 2, 38
_SOCKET_CALL = {"x86_64": 41, "aarch64": 198}
_OFFLINE = {
    **dict.fromkeys(("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "CLEARML_OFFLINE_MODE"), "1"),
    "WANDB_MODE": "disabled",
    "NEPTUNE_MODE": "debug",
    "COMET_START_ONLINE": "0",
}


def leave_network() -> bool:
    """For this process and all that it starts. Call it while there is one thread. False where the kernel cannot."""
    os.environ.update(_OFFLINE)
    return _enter_empty_namespace() or _refuse_sockets()


def confine_writes(folder: Path, note: Callable[[str], None]) -> None:
    """What the script writes goes under `folder`, and it reads it back from there."""
    from orchestrator.script.sandbox import isolation

    (temporary := folder / "tmp").mkdir(exist_ok=True)
    os.environ["TMPDIR"] = tempfile.tempdir = str(temporary)
    os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{folder}/mlflow.db"
    isolation.confine(str(folder / "files"), [str(folder.parent), str(cache_dir())], note)


def _enter_empty_namespace() -> bool:
    """It has a loopback of its own, so a script can still look for a free port."""
    unshare, user, group = ctypes.CDLL(None).unshare, os.getuid(), os.getgid()
    try:
        if unshare(_NEW_NETWORK):
            if unshare(_NEW_USERS | _NEW_NETWORK):
                return False
            for name, text in (
                ("setgroups", "deny"),
                ("uid_map", f"{user} {user} 1"),
                ("gid_map", f"{group} {group} 1"),
            ):
                Path("/proc/self", name).write_text(text)
        with socket.socket() as handle:
            fcntl.ioctl(handle, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    except OSError:
        return False
    return True


def _refuse_sockets() -> bool:
    """Many clusters turn namespaces off. Then seccomp fails `socket` for IPv4 and IPv6."""
    if (call := _SOCKET_CALL.get(platform.machine())) is None:
        return False
    load, jump_if, give, denied, allowed = 0x20, 0x15, 0x06, 0x50000 | 13, 0x7FFF0000
    program = (
        *((load, 0, 0, 0), (jump_if, 0, 4, call)),
        *((load, 0, 0, 16), (jump_if, 1, 0, socket.AF_INET), (jump_if, 0, 1, socket.AF_INET6)),
        *((give, 0, 0, denied), (give, 0, 0, allowed)),
    )
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    libc = ctypes.CDLL(None)
    libc.prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    return (
        libc.prctl(
            _SET_SECCOMP, ctypes.c_ulong(_FILTER), struct.pack("HP", len(program), ctypes.addressof(code))
        )
        == 0
    )
