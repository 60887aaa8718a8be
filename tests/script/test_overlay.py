"""Code must see in the overlay what it would see without it, while the real files stay as they are."""

import contextlib
import glob
import os
import shutil
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pytest

from orchestrator.patches import Patches
from orchestrator.script.sandbox.overlay import Overlay


def populate(folder):
    (folder / "out/old").mkdir(parents=True)
    for name in ("log.txt", "out/best.pt", "out/old/weights.pt"):
        (folder / name).write_text(f"real {name}")
    (folder / "last.pt").symlink_to("out/best.pt")
    (folder / "latest").symlink_to("out/old")
    return folder


def contents(folder):
    found = {}
    for parent, folders, files in os.walk(folder):
        found |= {os.path.relpath(Path(parent, name), folder): None for name in folders}
        paths = [Path(parent, name) for name in files]
        found |= {os.path.relpath(path, folder): path.exists() and path.read_bytes() for path in paths}
    return found


@contextlib.contextmanager
def overlay_in(root, hidden=()):
    with Patches() as patches:
        Overlay(str(root), ["/dev", "/proc"], hidden).install(patches)
        yield


def append(here):
    with open("log.txt", "a") as file:
        file.write("more")


def by_absolute_path(here):
    (here / "out" / ".." / "log.txt").write_text("new")


def through_links(here):
    Path("last.pt").write_text("new")
    Path("latest/weights.pt").write_text("newer")


def atomically(here):
    with tempfile.NamedTemporaryFile(dir="out", delete=False) as file:
        file.write(b"new")
    os.replace(file.name, "out/best.pt")


def rotate(here):
    os.rename("log.txt", "log.1")
    os.unlink("latest")
    shutil.move("out/old", "out/older")
    os.symlink("out/older", "latest")
    return Path("latest/weights.pt").read_text()


def clear(here):
    os.remove("latest")
    shutil.rmtree("out")
    os.makedirs("out/new")
    Path("out/new/a").touch()
    return glob.glob("out/*"), os.path.exists("out/old")


def copy(here):
    shutil.copyfile("log.txt", "out/best.pt")
    shutil.copytree("out", "backup")


def from_a_new_folder(here):
    os.makedirs("job/1")
    os.chdir("job/1")
    Path("copy.txt").write_text(Path("../../log.txt").read_text())


def map_in_place(here):
    np.memmap("log.txt", mode="r+")[:2] = 65
    np.save("out/array", np.arange(3))


def archive(here):
    with zipfile.ZipFile("out.zip", "w") as file:
        file.writestr(zipfile.ZipInfo("log.txt"), "new")
    shutil.unpack_archive("out.zip")
    os.remove(shutil.make_archive("backup", "tar", "out"))


def errors(here):
    for fails in (
        lambda: Path("log.txt").open("x"),  # noqa: SIM115
        lambda: Path("absent/a").touch(),
        lambda: os.remove("absent"),
        lambda: os.rmdir("out"),
        lambda: os.listdir("absent"),
        lambda: os.mkdir("log.txt"),
    ):
        with pytest.raises(OSError):
            fails()


@pytest.mark.parametrize(
    "work",
    [
        *(append, by_absolute_path, through_links, atomically, rotate),
        *(clear, copy, from_a_new_folder, map_in_place, archive, errors),
    ],
)
def test_work_looks_the_same_and_changes_nothing(work, tmp_path):
    plain, covered = populate(tmp_path / "plain"), populate(tmp_path / "covered")
    before = contents(covered)
    with contextlib.chdir(plain):
        expected = work(plain), contents(plain)
    with contextlib.chdir(covered), overlay_in(tmp_path / "overlay"):
        seen = work(covered), contents(covered)
    assert contents(covered) == before
    assert seen == expected


def test_hidden_paths_do_not_exist(tmp_path):
    real = populate(tmp_path / "real")
    with overlay_in(tmp_path / "overlay", [str(real / "out/old"), str(real / "log.txt")]):
        assert os.listdir(real / "out") == ["best.pt"]
        assert not list(real.rglob("weights.pt"))
        assert not (real / "log.txt").exists()
        with pytest.raises(FileNotFoundError):
            (real / "latest/weights.pt").read_text()
