"""Refuse a config whose aliases or interpolations multiply, before anything expands them."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import yaml

from orchestrator.errors import InputError

T = TypeVar("T", bound=Hashable)

MOST_COPIES = 10_000

_REFERENCE = re.compile(r"\$\{ *(?:oc\.[\w.]+: *)?(\.*)([\w.\[\]]+) *[,}]")


def check_aliases(text: str, file: Path) -> None:
    if "*" not in text:
        return
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError:
        return  # whoever loads it says so

    def children(node: yaml.Node) -> list[yaml.Node]:
        if isinstance(node, yaml.MappingNode):
            return [each for pair in node.value for each in pair]
        return node.value if isinstance(node, yaml.SequenceNode) else []

    if root and _copies(root, children, in_a_circle=MOST_COPIES + 1) > MOST_COPIES:
        raise InputError(
            f"{file}: its aliases repeat over {MOST_COPIES:,} values, the most that a config may"
        )


def check_interpolations(config: dict[str, Any]) -> None:
    values = dict(_paths(config, ()))

    def children(path: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
        value = values[path]
        yield from ((*path, key) for key, _ in _items(value))
        for dots, name in _REFERENCE.findall(value) if isinstance(value, str) else ():
            target = (*(path[: -len(dots)] if dots else ()), *re.findall(r"\w+", name))
            if target in values:
                yield target

    # OmegaConf names a circle itself.
    root: tuple[str, ...] = ()
    if _copies(root, children, in_a_circle=0) > MOST_COPIES:
        raise InputError(
            f"the config's interpolations repeat over {MOST_COPIES:,} values, the most that it may"
        )


def _copies(root: T, children: Callable[[T], Iterable[T]], in_a_circle: int) -> int:
    """How many more nodes the tree has than the graph that describes it."""
    sizes: dict[T, int] = {}

    def size(node: T) -> int:
        if node not in sizes:
            sizes[node] = in_a_circle
            sizes[node] = 1 + sum(map(size, children(node)))
        return sizes[node]

    try:
        return size(root) - len(sizes)
    except RecursionError:
        return MOST_COPIES + 1


def _paths(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    yield path, value
    for key, item in _items(value):
        yield from _paths(item, (*path, key))


def _items(value: Any) -> list[tuple[str, Any]]:
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [(str(key), item) for key, item in items]
