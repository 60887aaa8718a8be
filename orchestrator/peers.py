"""How a rank says that it died of another: its peer went away, or never came."""

from __future__ import annotations

import re

_PEER_GONE = re.compile(
    r"Connection (closed|reset) by (remote )?peer|gloo/transport|Gloo connectFullMesh|ncclRemoteError"
    r"|remote process exited|NCCL communicator was aborted|Failed to recv, got 0 bytes"
)
_TIMED_OUT = re.compile(
    r"Watchdog caught collective operation timeout|Timed out waiting \d+ms for (recv|send) operation"
    r"|failed to pass monitoredBarrier|wait timeout after \d+ms, keys|timed out in blocking wait"
)
_OF_A_COLLECTIVE = re.compile(r"gloo|nccl", re.IGNORECASE)
# For `explain`, in a wording's notation: all that other processes and launchers may say once one has died.
CASUALTY = (
    r"by (?:remote)? peer|broken pipe|timed out|timeout|nccl|gloo"
    r"|dist(?:backend|network|store)error|childfailed"
    r"|signalexception|process(?:exited|raised)|calledprocess|rendezvous"
    r"|exited unexpectedly|eoferror|connection"
    r"|actor(?:died|error|unavailable)|workercrashed|trainingfailed|raytaskerror|no executable batch size"
    r"|brokenprocesspool|in (?:dataloader worker|replica|pin memory)|(?:cuda|cudnn) error|keyboardinterrupt"
)


def lost_peer(text: str) -> bool:
    return bool(_PEER_GONE.search(text))


def lost_peer_in_a_collective(text: str) -> bool:
    """A connection to a server can be reset in the same words."""
    return any(lost_peer(line) and _OF_A_COLLECTIVE.search(line) for line in text.splitlines())


def timed_out(text: str) -> bool:
    """Whether the process group's own timeout ended a wait for other ranks."""
    return bool(_TIMED_OUT.search(text))
