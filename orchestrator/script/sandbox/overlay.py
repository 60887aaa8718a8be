"""A copy-on-write view of the file system, for the Python code of one process.

What it writes goes under one folder, at its full path, and is read back from there. What it deletes
is only hidden. Every other file reads as it is.
"""

from __future__ import annotations

import builtins
import bz2
import contextlib
import errno
import io
import os
import shutil
import stat
import tarfile
import threading
import tokenize
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from orchestrator.patches import Function, Patches

WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

_DEVICES = ("/dev", "/proc")  # their links lead to pipes and deleted files
_MOST_LINKS = 40
_READERS = ("stat", "lstat", "statvfs", "pathconf", "access", "readlink", "chdir", "listxattr", "getxattr")
_CHANGERS = ("chmod", "chown", "utime", "truncate", "setxattr")


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


class Overlay:
    def __init__(self, root: str, shared: Iterable[str], hidden: Iterable[str] = ()) -> None:
        """`shared` folders are written in place. `hidden` paths seem not to exist."""
        self.root = os.path.realpath(root)
        self.on_read: Callable[[str], None] = lambda path: None
        self._shared = [os.path.realpath(folder) for folder in shared]
        self._hidden = set(hidden)
        self._local = threading.local()
        os.makedirs(self.root, exist_ok=True)

    def install(self, patches: Patches) -> None:
        handlers: list[tuple[object, str, Function]] = [
            (builtins, "open", self._open),
            (io, "open", self._open),
            # These keep the one that they found at import.
            *((tarfile, "bltn_open", self._open), (bz2, "_builtin_open", self._open)),
            (tokenize, "_builtin_open", self._open),
            (os, "open", self._os_open),
            (os, "mkdir", self._mkdir),
            (os, "listdir", self._listdir),
            (os, "scandir", self._scandir),
            (os, "symlink", self._symlink),
            (os, "link", self._link),
            (shutil, "rmtree", self._remove),
            *((os, name, self._rename) for name in ("rename", "replace")),
            *((os, name, self._remove) for name in ("remove", "unlink", "rmdir")),
            *((os, name, self._read) for name in _READERS),
            *((os, name, self._change) for name in _CHANGERS),
        ]
        for owner, name, handler in handlers:
            patches.wrap(owner, name, lambda original, handler=handler: _Routed(self, handler, original))  # type: ignore[misc]

    def to_read(self, path: Any, follow: bool = True) -> Any:
        """Where this path's content is."""
        with self.bypassed():
            if (name := self._name(path)) is None:
                return path
            return self._content(path, self._followed(name) if follow else name)

    def to_open(self, path: Any) -> Any:
        """The same, for a file whose content is about to be read."""
        with self.bypassed():
            if (name := self._name(path)) is None:
                return path
            if not os.path.lexists(self.root + (name := self._followed(name))):
                self.on_read(name)
            return self._content(path, name)

    def to_write(self, path: Any, keep_content: bool = False) -> Any:
        """Where to write this path."""
        with self.bypassed():
            if (name := self._name(path)) is None:
                return path
            if self._name(name := self._followed(name)) is None:
                return name
            copy = self.root + name
            if self._is_visible(os.path.dirname(name)):
                os.makedirs(os.path.dirname(copy), exist_ok=True)
            if not os.path.lexists(copy) and self._is_visible(name):
                if stat.S_ISDIR(mode := os.stat(name).st_mode):
                    os.makedirs(copy, exist_ok=True)
                elif not stat.S_ISREG(mode):
                    return path  # a pipe or a terminal holds nothing to lose
                elif keep_content:
                    shutil.copy2(name, scratch := f"{copy}.{os.getpid()}")
                    os.replace(scratch, copy)
            return copy

    @property
    def is_bypassed(self) -> bool:
        return getattr(self._local, "bypassed", False)

    @contextlib.contextmanager
    def bypassed(self) -> Iterator[None]:
        """Let this thread reach the real files."""
        before, self._local.bypassed = self.is_bypassed, True
        try:
            yield
        finally:
            self._local.bypassed = before

    def _content(self, path: Any, name: str) -> Any:
        copy = self.root + name
        # A folder that is in both places is the real one, as for a working directory.
        if os.path.lexists(copy) and not (os.path.isdir(copy) and self._is_visible(name)):
            return copy
        if self._is_hidden(name):
            return copy
        return path if path == name or (os.path.lexists(path) and not self._is_copy(path)) else name

    def _name(self, path: Any) -> str | None:
        """The path's one name in the view, with the links among its folders followed. None if it is shared."""
        if not isinstance(path, str | bytes | os.PathLike) or not (text := os.fsdecode(path)):
            return None
        name = self._resolved(text, follow_last=False)
        return None if any(is_within(name, shared) for shared in self._shared) else name

    def _followed(self, name: str) -> str:
        """Writing through a link, such as `last.pt`, must not reach the real file behind it."""
        return self._resolved(name, follow_last=True) if self._link_at(name) else name

    def _resolved(self, path: str, follow_last: bool) -> str:
        parts = [part for part in os.path.join(os.getcwd(), path).split("/") if part not in ("", ".")]
        name, links = "/", 0
        while parts:
            name = os.path.normpath(os.path.join(name, parts.pop(0)))
            name = "/" if name == self.root else name
            if name in _DEVICES:
                return os.path.join(name, *parts)
            if (parts or follow_last) and links < _MOST_LINKS and (link := self._link_at(name)):
                target = os.readlink(link)
                parts[:0] = filter(None, target.split("/"))
                name, links = "/" if target.startswith("/") else os.path.dirname(name), links + 1
        return name

    def _link_at(self, name: str) -> str | None:
        """The link that has this name in the view, if there is one."""
        if os.path.lexists(copy := self.root + name):
            return copy if os.path.islink(copy) else None
        return name if os.path.islink(name) and not self._is_hidden(name) else None

    def _is_copy(self, path: Any) -> bool:
        return is_within(os.path.realpath(os.fsdecode(path)), self.root)

    def _is_hidden(self, name: str) -> bool:
        while name != "/" and name not in self._hidden:
            name = os.path.dirname(name)
        return name != "/"

    def _is_visible(self, name: str) -> bool:
        return os.path.exists(name) and not self._is_hidden(name)

    def _open(self, original: Function, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("opener"):  # it comes back through os.open
            self._local.bypassed = False
        elif set(mode) & set("wxa+"):
            file = self.to_write(file, keep_content="w" not in mode)
        else:
            file = self.to_open(file)
        return original(file, mode, *args, **kwargs)

    def _os_open(self, original: Function, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        path = _at(path, kwargs.pop("dir_fd", None))
        keep = not flags & os.O_TRUNC
        place = self.to_write(path, keep) if flags & WRITING_FLAGS else self.to_open(path)
        return original(place, flags, *args, **kwargs)

    def _read(self, original: Function, path: Any, *args: Any, **kwargs: Any) -> Any:
        follow = kwargs.get("follow_symlinks", original.__name__ not in ("lstat", "readlink"))
        return original(self.to_read(_at(path, kwargs.pop("dir_fd", None)), follow), *args, **kwargs)

    def _change(self, original: Function, path: Any, *args: Any, **kwargs: Any) -> Any:
        return original(self.to_write(_at(path, kwargs.pop("dir_fd", None)), True), *args, **kwargs)

    def _mkdir(self, original: Function, path: Any, *args: Any, **kwargs: Any) -> None:
        """Once, even if the real folder exists: the real run may have been the one to make it."""
        path = _at(path, kwargs.pop("dir_fd", None))
        if (name := self._name(path)) and self._is_visible(name) and not os.path.isdir(name):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path)
        if name and self._is_visible(os.path.dirname(name)):
            os.makedirs(os.path.dirname(self.root + name), exist_ok=True)
        original(self.root + name if name else path, *args, **kwargs)

    def _places(self, path: Any) -> list[tuple[Any, Callable[[str], bool]]]:
        """The folders that make up this one, each with a test of which of its entries show."""
        name = None if isinstance(path, bytes) else self._name(path)
        if name is None:
            return [(path, lambda entry: True)]
        name = self._followed(name)
        copy = self.root + name

        def shows(entry: str) -> bool:
            return os.path.join(name, entry) not in self._hidden and not os.path.lexists(f"{copy}/{entry}")

        real = [(self.to_read(path), shows)] if self._is_visible(name) else []
        return [*real, (copy, lambda entry: True)] if os.path.isdir(copy) or not real else list(real)

    def _listdir(self, original: Function, path: Any = ".") -> list[Any]:
        return [
            entry for place, shows in self._places(path or ".") for entry in original(place) if shows(entry)
        ]

    def _scandir(self, original: Function, path: Any = ".") -> _Entries:
        places = self._places(path or ".")
        return _Entries([entry for place, shows in places for entry in original(place) if shows(entry.name)])

    def _remove(self, original: Function, path: Any, *args: Any, **kwargs: Any) -> None:
        path = _at(path, kwargs.pop("dir_fd", None))
        name = self._name(path)
        is_real = name is not None and os.path.lexists(name) and not self._is_hidden(name)
        if name and is_real:
            if original.__name__ == "rmdir" and self._listdir(os.listdir, path):
                raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), path)
            self._hidden.add(name)
        if not (name and is_real) or os.path.lexists(self.root + name):
            original(self.root + name if name else path, *args, **kwargs)

    def _rename(self, original: Function, src: Any, dst: Any, **folders: int | None) -> None:
        src, dst = _at(src, folders.get("src_dir_fd")), _at(dst, folders.get("dst_dir_fd"))
        name = self._name(src)
        source = self.root + name if name else src
        if name and self._is_visible(name):
            if os.path.isdir(name):
                shutil.copytree(name, source, ignore=self._not_shown, dirs_exist_ok=True)
            elif not os.path.lexists(source):
                source = self.to_write(src, keep_content=True)
            self._hidden.add(name)
        target = self._entry(dst)
        try:
            original(source, target)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            shutil.move(source, target)

    def _not_shown(self, folder: str, entries: list[str]) -> list[str]:
        paths = {entry: os.path.join(folder, entry) for entry in entries}
        return [e for e, path in paths.items() if path in self._hidden or os.path.isfile(self.root + path)]

    def _symlink(self, original: Function, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        original(src, self._entry(_at(dst, kwargs.pop("dir_fd", None))), *args, **kwargs)

    def _link(self, original: Function, src: Any, dst: Any, **kwargs: Any) -> None:
        original(self.to_write(src, keep_content=True), self._entry(dst), **kwargs)

    def _entry(self, path: Any) -> Any:
        """Where to put a new entry of this name, in place of any link that has it."""
        name = self._name(path)
        return os.path.join(self.to_write(os.path.dirname(name)), os.path.basename(name)) if name else path


class _Routed:
    """An object, not a function: classes keep `os.unlink` and the like as attributes, and must not bind it."""

    def __init__(self, overlay: Overlay, handler: Function, original: Function) -> None:
        self._overlay, self._handler, self._original = overlay, handler, original

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._overlay.is_bypassed:
            return self._original(*args, **kwargs)
        with self._overlay.bypassed():
            return self._handler(self._original, *args, **kwargs)

    def __reduce__(self) -> str:
        return self._original.__name__


class _Entries(contextlib.AbstractContextManager["_Entries"]):
    """What `os.scandir` gives."""

    def __init__(self, entries: list[os.DirEntry[Any]]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> _Entries:
        return self

    def __next__(self) -> os.DirEntry[Any]:
        return next(self._entries)

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


def _at(path: Any, folder: int | None) -> Any:
    return path if folder is None else os.path.join(os.readlink(f"/proc/self/fd/{folder}"), os.fsdecode(path))
