"""What a model cannot take, learned from the layouts that failed to trace."""

from __future__ import annotations

from orchestrator.predict.sizing.choices import Choice

_Setting = tuple[str, object]
_REFUSABLE = ("tensor", "pipeline", "loss_chunks", "recompute", "offload")


class Refusals:
    def __init__(self) -> None:
        self._worked: set[_Setting] = set()
        self._refused: list[set[_Setting]] = []

    def accept(self, choice: Choice) -> None:
        self._worked |= _settings(choice)

    def refuse(self, choice: Choice) -> None:
        """Blame those of its settings that have not yet worked, or else all of them together."""
        if settings := _settings(choice):
            self._refused.append(settings - self._worked or settings)

    def allows(self, choice: Choice) -> bool:
        return not self._refused or not any(map(_settings(choice).issuperset, self._refused))


def _settings(choice: Choice) -> set[_Setting]:
    return {
        (name, value)
        for name in _REFUSABLE
        if (value := getattr(choice, name)) != Choice._field_defaults[name]
    }
