"""Put `hydra_app/` in a user's folder, edit it, and read what its ranks wrote."""

import shutil
from pathlib import Path

TOKEN = "open-sesame-1234"


def install(folder):
    shutil.copytree(Path(__file__).with_name("hydra_app"), folder, dirs_exist_ok=True)


def edit(folder):
    for name, old, new in (
        ("parts/models.py", "first", "second"),
        ("conf/model/small.yaml", "16", "17"),
        ("train.py", "rank{", "edited{"),
    ):
        (folder / name).write_text((folder / name).read_text().replace(old, new))
    (folder / "conf/model/big.yaml").unlink()


def written(run):
    """Each rank's edition of the model, its width, and whether the app got its secret."""
    texts = (path.read_text().split() for path in sorted(Path(run["output_dir"]).glob("rank*.txt")))
    return [(edition, int(width), token == TOKEN[::-1]) for edition, width, token in texts]
