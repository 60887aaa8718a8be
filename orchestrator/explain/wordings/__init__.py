"""The known messages, a file for each kind of memory or library."""

import pkgutil

from orchestrator.explain.wording import Wording

# Where two match at the same place, the earlier one wins.
_LISTS = (
    "library:PINNED",
    "library:LIBRARIES",
    "device:DEVICE",
    "host:HOST",
    "host:SHARED_MEMORY",
    "other:KILLED",
    "other:LOOK_ALIKES",
)

WORDINGS: tuple[Wording, ...] = tuple(
    each for name in _LISTS for each in pkgutil.resolve_name(f"{__name__}.{name}")
)
