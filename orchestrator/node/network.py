"""Where the nodes of a run meet."""

from __future__ import annotations

import contextlib
import fcntl
import socket
import struct
from collections.abc import Iterator

from orchestrator.errors import InputError
from orchestrator.spec import LauncherSpec

_SIOCGIFADDR = 0x8915


def rendezvous_host(launcher: LauncherSpec, default: str) -> str:
    """This node's address for the others. `default` is the one that the scheduler knows it by."""
    if launcher.rendezvous_host:
        return launcher.rendezvous_host.replace("{host}", socket.gethostname())
    return _address_of(launcher.network_interface.split(",")[0]) if launcher.network_interface else default


@contextlib.contextmanager
def held_port() -> Iterator[int]:
    """A free port that no other job can be given. As we never listen on it, torch's store can still bind it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", 0))
        yield holder.getsockname()[1]


def _address_of(interface: str) -> str:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        try:
            answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", interface.encode()[:15]))
        except OSError:
            names = ", ".join(name for _, name in socket.if_nameindex())
            raise InputError(
                f"launcher.network_interface={interface}: {socket.gethostname()} has no such interface with an "
                f"IPv4 address; choose from {names}, or set launcher.rendezvous_host too"
            ) from None
    return socket.inet_ntoa(answer[20:24])
