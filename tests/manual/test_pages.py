"""The manual against the product."""

import re
import shlex
import shutil

import pytest

from docs import config_reference
from orchestrator.cli.parsing import parse
from orchestrator.config.cell import Invocation
from orchestrator.config.composing import compose_all
from tests.manual.following import ROOT, follow, is_shown_as

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def commands(page, language):
    blocks = re.findall(rf"^```(?:{language})\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    lines = "".join(blocks).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("orchestrator ")]


def test_the_config_reference_is_the_schemas():
    assert config_reference.PAGE.read_text() == config_reference.page(), "run python -m docs.config_reference"


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings_that_exist(page):
    broken = []
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{name}#{anchor}")
    assert broken == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_use_real_flags_and_keys(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    faults = []
    for arguments in map(parse, commands(page, "sh")):
        if getattr(arguments, "overrides", None):
            is_sweep = arguments.multirun or arguments.command == "size"
            compose_all(Invocation(tuple(arguments.overrides), is_sweep, arguments.config_dir), faults)
    assert faults == []


def test_the_readme_names_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


@pytest.mark.slow
def test_the_readmes_commands_run(site):
    shutil.copy(ROOT / "examples/train_ddp.py", site.folder / "train.py")
    set_up = dict.fromkeys(("pip install", "make run", "make test"), ":")
    assert {outcome.code for outcome in follow("README.md", site, set_up)} == {0}
    assert [result["status"] for result in site.results()] == ["ok"]


def test_a_shown_line_may_differ_in_ids_and_times_but_not_in_words_or_sizes():
    shown, ids = "k3f9qa2m  ok  1.00 GiB  rank 0  79.6 ms ...", {}
    assert not is_shown_as(shown, "abcdefgh oom 1.00 GiB rank 0 79.6 ms", ids)
    assert not is_shown_as(shown, "abcdefgh ok 1.20 GiB rank 0 79.6 ms", ids)
    assert is_shown_as(shown, "abcdefgh ok 1010.5 MiB rank 1 2.0 s and more", ids)
    assert ids == {"k3f9qa2m": "abcdefgh"}
