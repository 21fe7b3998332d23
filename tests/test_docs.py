"""The manual's links lead somewhere, and its guides work as they are written."""

import re
import subprocess

import pytest

from tests import manual
from tests.project import CHECKOUT

README = CHECKOUT / "README.md"
MANUAL = sorted(manual.DOCS.rglob("*.md"))


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    titles = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize(
    "page", [README, CHECKOUT / "CHANGELOG.md", *MANUAL], ids=lambda page: str(page.relative_to(CHECKOUT))
)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https:)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page for page in MANUAL if f"({page.relative_to(CHECKOUT)})" not in README.read_text()] == []


def test_the_code_cites_only_pages_that_exist():
    folders = ("sweeper", "benchmarks", "tasks", "conf", "train")
    search = ["grep", "-rIhoE", r"docs/[a-z/-]+\.md", *folders]
    cited = set(subprocess.check_output(search, cwd=CHECKOUT, text=True).split())
    assert [page for page in cited if not (CHECKOUT / page).exists()] == []


def test_the_readmes_sweep_can_be_planned(project):
    project.code("def main(cfg): pass", "train.py")
    project.code(re.search(r"```yaml\n(.*?)```", README.read_text(), re.DOTALL)[1], "sweep.yaml")
    assert len(project.json("plan", "sweep.yaml")["runs"]) == 9
    assert len(project.json("plan", "sweep.yaml", "--local", "lr=1")["runs"]) == 3


@pytest.mark.slow
def test_the_start_page(project):
    assert len(manual.follow(project, "start.md", exact=True)) == 2


@pytest.mark.slow
@pytest.mark.parametrize("guide", ["cost", "follow-up", "results", "stacks"])
def test_a_guide_shows_real_output(project, guide):
    manual.write(project, manual.quiet(manual.files("start.md")))
    assert manual.follow(project, f"guides/{guide}.md")


@pytest.mark.slow
@pytest.mark.parametrize(("guide", "last"), [("resume", "3 done"), ("steering", "Setting aside 1 run")])
def test_a_guide_that_acts_on_a_running_sweep(project, guide, last):
    """What these commands print depends on how far the runs have come, so only their end is checked."""
    manual.write(project, manual.quiet(manual.files("start.md")))
    outputs = [project.sweeper(*words) for words in manual.commands(f"guides/{guide}.md")]
    assert last in outputs[-1]


@pytest.mark.slow
def test_the_live_pages_guide(project):
    manual.write(project, manual.quiet(manual.files("start.md")))
    (block,) = manual.blocks("guides/live-page.md", "console")
    (run, pointer), (ui, address) = manual.transcript(*block)
    assert manual.missing(pointer, project.sweeper(*run)) == []
    page = project.start(*ui, "--no-open")
    said = page.stdout.readline() + page.stdout.readline()
    page.terminate()
    page.communicate()
    project.sweeper("stop", "demo")
    assert manual.missing(address, said) == [], said
