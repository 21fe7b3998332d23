"""docs/reference/ says what the code does today."""

import json
import re

import pytest
from typer.testing import CliRunner

from docs import generate
from sweeper.cli.commands import app
from sweeper.config.reading.section import known_keys
from sweeper.settings.base import Section
from tests.folders import Writer


@pytest.fixture(scope="module")
def pages():
    return {path.name: text for path, text in generate.pages().items()}


def headings(page):
    return re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", page, flags=re.DOTALL), re.MULTILINE)


def entry(page, command):
    return page.partition(f"\n## {command}\n")[2].partition("\n## ")[0]


def test_the_pages_are_current(pages):
    stale = [name for name, text in pages.items() if (generate.FOLDER / name).read_text("utf-8") != text]
    assert stale == [], "Run: make reference"


def test_every_setting_has_a_heading(pages):
    assert {key.removeprefix("sweeper.") for key in known_keys()} <= set(headings(pages["settings.md"]))


def test_no_two_headings_share_an_anchor(pages):
    for page in pages.values():
        anchors = [generate.anchor(title) for title in headings(page)]
        assert len(anchors) == len(set(anchors))


class Undescribed(Section):
    first: int = 1
    """It has one."""

    second: int = 2


def test_a_setting_needs_a_description():
    with pytest.raises(ValueError, match=r"Undescribed\.second has no description"):
        list(generate.settings(Undescribed))


@pytest.mark.parametrize(
    ("key", "line"),
    [
        ("cloud.max_leases", "A whole number from 1 to 64. Default: `1`."),
        ("checkpoint_every", "A duration. Default: `5m`."),
        ("takes.time", "A duration above 0. Required."),
        ("metric.summary", "`last` or `best`."),
        ("stack_size", "A whole number from 1 or `auto`. Default: `auto`."),
    ],
)
def test_types_and_defaults_are_read_from_the_fields(pages, key, line):
    assert f"### {key}\n\n*{line}*\n" in pages["settings.md"]


def test_a_command_lists_its_options_and_not_its_hidden_ones(pages):
    check = entry(pages["commands.md"], "check")
    assert re.search(r"\| `--for TIME` \| .* Default: `60s`\. \|", check)
    assert "`--entry`" in check
    assert "--multirun" not in check


def test_help_leaves_the_details_to_the_reference(pages):
    assert "`set-aside/`" in pages["commands.md"]
    assert "set-aside/" not in CliRunner().invoke(app, ["redo", "--help"]).output


def test_help_spells_arguments_as_the_reference_does():
    text = CliRunner().invoke(app, ["stop", "--help"], prog_name="sweeper").output
    assert text.startswith("Usage: sweeper stop [OPTIONS] SWEEP [RUN]...\n")
    assert re.search(r"\n  SWEEP  +A name", text)


def test_the_fields_of_json_are_described(pages, project):
    writer = Writer(project.path / "done", [{"lr": 1}])
    writer.attempt(writer.runs[0], [{"loss": 1}])
    folder = str(writer.finish().path)
    status, show = (
        json.loads(CliRunner().invoke(app, [command, folder, "lr=1", "--json"]).stdout)
        for command in ("status", "show")
    )
    project.code("def main(cfg): pass")
    project.config({"lr": 1})
    plan = project.json("plan", "s.yaml")
    fields = {
        "plan": {*plan, *plan["runs"][0]},
        "status": {*status, *status["runs"][0]},
        "show": {*show} - {*status["runs"][0]},
    }
    for command, names in fields.items():
        assert names - set(re.findall(r"`(\w+)`", entry(pages["commands.md"], command))) == set(), command
