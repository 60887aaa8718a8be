"""A Hydra app's config folders, found by reading its code and its arguments. It is never run for that."""

from __future__ import annotations

import ast
import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from orchestrator import secrets
from orchestrator.errors import InputError

WITHHELD = "<a secret, which is read from the original>"

_MOST_ENTRIES, _MOST_BYTES = 20_000, 2**20
_FLAGS = ("--config-dir", "-cd", "--config-path", "-cp")
_SEARCH_PATH = re.compile(r"\b(?:file|pkg)://[^\s,\]\"']+")
_NOT_CONFIGS = ("outputs", "multirun", "wandb", "node_modules", "__pycache__")
_SIGNS_OF_NO_CONFIGS = ({".hydra"}, {"pyvenv.cfg"}, {"conda-meta"}, {"spec.json", "job.json"})


def named_in_code(file: Path, source: bytes) -> Iterator[Path]:
    """Where `config_path` is computed, any folder that the file names and that sounds like configs."""
    if not re.search(rb"^\s*(import|from) hydra\b", source, re.MULTILINE):
        return
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):
        return
    texts = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    home = Path(os.path.realpath(file)).parent
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        if re.fullmatch(r"(hydra[._])?(main|initialize(_config_\w+)?)", ast.unparse(call.func)):
            given = [
                each.value
                for each in call.keywords
                if each.arg not in ("config_name", "version_base", "job_name")
            ]
            for value in [*call.args[:1], *given]:
                if isinstance(value, ast.Constant):
                    found = [locate(each, [home, Path.cwd()]) for each in _readings(str(value.value), home)]
                else:
                    likely = [
                        text for text in texts if re.fullmatch(r"[\w./-]{0,99}(conf|cfg)[\w./-]{0,99}", text)
                    ]
                    found = [
                        locate(str(base / text), [])
                        for text in likely
                        for base in (home, home.parent, Path.cwd())
                    ]
                yield from filter(None, found)


def named_in_arguments(words: Sequence[str], homes: Sequence[Path]) -> Iterator[Path]:
    words = [part for word in words for part in (word.split("=", 1) if word.startswith("--") else [word])]
    for flag, value in itertools.pairwise(words):
        if flag in _FLAGS:
            bases = [Path.cwd()] if flag in _FLAGS[:2] else homes
            yield from filter(
                None, (locate(each, homes) for base in bases for each in _readings(value, base))
            )


def on_search_path(text: str, roots: Sequence[Path]) -> Iterator[Path]:
    """The folders of a `hydra.searchpath` in a config or an override."""
    if "searchpath" in text:
        yield from filter(None, (locate(each, roots) for each in _SEARCH_PATH.findall(text)))


def locate(place: str, roots: Sequence[Path]) -> Path | None:
    return next(filter(os.path.isdir, candidates(place, roots)), None)


def candidates(place: str, roots: Sequence[Path]) -> list[Path]:
    """Where an absolute path, `file://PATH` or `pkg://PACKAGE` may lead."""
    if place.startswith("pkg://"):
        folders = [root / place.removeprefix("pkg://").replace(".", "/") for root in roots]
    else:
        folders = [Path(place.removeprefix("file://"))] if place.startswith(("file://", "/")) else []
    return [Path(os.path.realpath(folder)) for folder in folders]


def files_in(folder: Path) -> dict[Path, bytes]:
    """Its YAML files by their paths within it, without their secrets. It may be the project's own folder."""
    files, seen, entries = {}, set(), 0
    for parent, folders, names in os.walk(folder, followlinks=True):
        listed, real = {*folders, *names}, os.path.realpath(parent)
        if real in seen or (parent != str(folder) and any(sign <= listed for sign in _SIGNS_OF_NO_CONFIGS)):
            folders.clear()
            continue
        seen.add(real)
        is_project = any(name.endswith(".py") and name != "__init__.py" for name in names)
        folders[:] = [
            name for name in folders if name[0] != "." and not (is_project and name in _NOT_CONFIGS)
        ]
        if (entries := entries + len(listed)) > _MOST_ENTRIES:
            raise InputError(f"{folder} holds over {_MOST_ENTRIES:,} files, so its configs are not copied")
        for path in (Path(parent, name) for name in names if name.endswith((".yaml", ".yml"))):
            if path.is_file() and os.access(path, os.R_OK):
                files[path.relative_to(folder)] = _without_secrets(path.read_bytes())
    return files


def top_level_keys(files: Mapping[Path, bytes]) -> set[str]:
    """Of a folder's primary configs, with the names of its groups."""
    primary = "\n".join(text.decode(errors="replace") for path, text in files.items() if len(path.parts) == 1)
    return {*re.findall(r"^(\w+):", primary, re.MULTILINE), *(path.parts[0] for path in files)}


def _readings(value: str, home: Path) -> list[str]:
    """As a folder, or else as a package."""
    if "://" in value:
        return [value]
    return [str(home / value)] if (home / value).is_dir() else [f"pkg://{value}"]


def _without_secrets(content: bytes) -> bytes:
    import yaml

    if len(content) > _MOST_BYTES:
        return content
    try:
        text = content.decode("utf-8-sig")
        tokens = list(yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
    except (ValueError, yaml.YAMLError):
        return content  # the app will report it
    masked = text
    for before, token in reversed(list(itertools.pairwise(tokens))):
        if isinstance(token, yaml.ScalarEvent) and token.start_mark and token.end_mark:
            start, end = token.start_mark.index, token.end_mark.index
            key = before.value if isinstance(before, yaml.ScalarEvent) else ""
            is_value = before.end_mark and ":" in text[before.end_mark.index : start]
            pair = {key if is_value else "": token.value}
            if secrets.mask(pair) != pair:
                anchor, ending = (
                    f"&{token.anchor} " * bool(token.anchor),
                    "\n" * text[start:end].endswith("\n"),
                )
                masked = f'{masked[:start]}{anchor}"{WITHHELD}"{ending}{masked[end:]}'
    masked = re.sub(r"(?m)^\s*#.*", lambda comment: secrets.redact(comment[0]), masked)
    return content if masked == text else masked.encode()
