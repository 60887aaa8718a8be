"""The user's code as it was at submission.

The files that a config names, and the local modules that they import, are copied into the run folder.
Ranks run those copies under the originals' `__file__`, so paths built from it still lead somewhere.
"""

from __future__ import annotations

import ast
import importlib.abc
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType

from orchestrator.record.files import read_json, write_json
from orchestrator.spec import Spec

_INDEX = "index.json"
_MOST_FILES = 2000


def collect(spec: Spec) -> dict[Path, bytes]:
    """The source of every local file that this spec would run."""
    targets = [spec.workload.target, spec.compile.wrapper, spec.recompute.cost]
    names = [target.rpartition(":" if ":" in target else ".")[0] for target in targets if target]
    names += spec.job.entry_points
    names += filter(None, [spec.optimizer.submission_path])
    entries = [Path(os.path.abspath(name)) for name in names if Path(name).is_file()]
    roots = [*dict.fromkeys(entry.parent for entry in entries), Path.cwd()]
    pending = entries + [file for name in names if "/" not in name for file in _module_files(name, roots)]
    sources: dict[Path, bytes] = {}
    while pending and len(sources) < _MOST_FILES:
        if (file := pending.pop(0)) not in sources:
            sources[file] = file.read_bytes()
            pending += _imported_files(file, sources[file], roots)
    return sources


def write(folder: Path, sources: dict[Path, bytes]) -> None:
    index = {}
    for original, source in sources.items():
        local = os.path.relpath(original)
        copy = Path("elsewhere", *original.parts[1:]) if local.startswith("..") else Path(local)
        (folder / copy).parent.mkdir(parents=True, exist_ok=True)
        (folder / copy).write_bytes(source)
        index[str(original) if local.startswith("..") else local] = str(copy)
    if index:
        write_json(folder / _INDEX, {"files": index})


def activate(folder: Path, cwd: Path | None = None) -> None:
    """From now on, import the copies in `folder` wherever an import would have read their originals."""
    files = (read_json(folder / _INDEX) or {}).get("files", {})
    copies = {os.path.abspath(Path(cwd or Path.cwd(), name)): folder / copy for name, copy in files.items()}
    if copies:
        sys.meta_path.insert(0, _Finder(copies))


def loader_for(name: str, original: Path) -> importlib.machinery.SourceFileLoader | None:
    """A loader of this file's copy, if a snapshot is active and has one."""
    for finder in sys.meta_path:
        if isinstance(finder, _Finder) and (copy := finder.copies.get(os.path.abspath(original))):
            return _Loader(name, str(original), copy)
    return None


class _Loader(importlib.machinery.SourceFileLoader):
    def __init__(self, name: str, original: str, copy: Path) -> None:
        super().__init__(name, original)
        self._copy = copy

    def get_source(self, fullname: str) -> str:
        return importlib.util.decode_source(self._copy.read_bytes())

    def get_code(self, fullname: str) -> CodeType:
        # Tracebacks and `inspect` read the file that the code names, so it names an edited file's copy.
        source, original = self._copy.read_bytes(), Path(self.path)
        unchanged = original.is_file() and original.read_bytes() == source
        return compile(source, original if unchanged else self._copy, "exec", dont_inherit=True)


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, copies: dict[str, Path]) -> None:
        self.copies = copies
        self._names = {
            path.parent.name if path.stem == "__init__" else path.stem for path in map(Path, copies)
        }

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        last = name.rpartition(".")[2]
        if last not in self._names:
            return None
        live = importlib.machinery.PathFinder.find_spec(name, path)
        if live and live.origin:
            candidates = [Path(live.origin)]
        else:
            endings = (f"{last}/__init__.py", f"{last}.py")
            candidates = [Path(folder, ending) for folder in path or sys.path for ending in endings]
        for candidate in candidates:
            if loader := loader_for(name, candidate):
                return importlib.util.spec_from_file_location(name, candidate, loader=loader)
        return None


def _module_files(name: str, roots: Sequence[Path]) -> Iterator[Path]:
    """The local files that `import name` would run: the module and the packages above it."""
    parts = name.split(".")
    for root in roots if parts[0] != "orchestrator" else ():
        for depth in range(1, len(parts) + 1):
            base = root.joinpath(*parts[:depth])
            yield from filter(Path.is_file, (base / "__init__.py", Path(f"{base}.py")))


def _imported_files(file: Path, source: bytes, roots: Sequence[Path]) -> Iterator[Path]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return  # the rank will report it, with its line
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _module_files(alias.name, roots)
        elif isinstance(node, ast.ImportFrom):
            bases = file.parents[node.level - 1 : node.level] if node.level else roots
            for alias in node.names:
                yield from _module_files(".".join(filter(None, (node.module, alias.name))), bases)
