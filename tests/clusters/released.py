"""Runs that version 0.1 left unfinished. They were made in /tmp/example, by a Python in /opt/venv."""

import shutil
import sys

from tests.harness import FIXTURES

FINAL_LOSS = 1.6277533173561096
"""Of the runs on Slurm and Ray, undisturbed."""


def install(name, site, shared=None):
    """Put them in this folder as if they had been made there, and give their saved results."""
    shutil.copytree(FIXTURES / "released-0.1" / name, site.folder, dirs_exist_ok=True)
    if shared:
        shutil.move(site.folder / "saved", shared / "saved")
    places = {
        "/tmp/example/saved": f"{shared}/saved",
        "/tmp/example": site.folder,
        "/opt/venv/bin/python": sys.executable,
    }
    for path in (*site.folder.glob("runs/*/spec.json"), *site.folder.glob("runs/*/job.sbatch")):
        text = path.read_text()
        for old, new in places.items():
            text = text.replace(old, str(new))
        path.write_text(text)
    return site.results()
