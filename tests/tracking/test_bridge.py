"""What a script gets back from the W&B bridge: its config, its artifacts and its further runs."""

import json

import pytest

from sweeper import tracking
from sweeper.model import Reason
from tests.folders import Writer
from tests.tracking.test_scripts import attempt, curve

TYPED = [
    "--lr=0.1",
    "--hidden",
    "64",
    "32",
    "--amp",
    "no",
    "--fold",
    "3",
    "--tokens",
    "1e3",
    "--tags",
    "a",
    "b",
]
GIVEN = {"lr": 0.1, "hidden": [64, 32], "amp": "no", "fold": 3, "tokens": 1000.0, "tags": "a"}
PARSED = {"lr": 0.2, "hidden": [64, 32], "amp": False, "fold": "3", "tokens": 1000, "tags": ["a", "b"]}
DEFAULTS = "dict(lr=9, hidden=[8], amp=True, fold='all', tokens=None, tags=['x'])"
PARSER = """
import argparse
p = argparse.ArgumentParser()
p.add_argument("--lr", type=lambda text: 2 * float(text), default=9)
p.add_argument("--hidden", type=int, nargs="+")
p.add_argument("--amp", type=lambda text: text == "yes")
p.add_argument("--fold")
p.add_argument("--tokens", type=lambda text: int(float(text)))
p.add_argument("--tags", nargs="+")
"""
SHOW = "\nprint(json.dumps(dict(wandb.config))); wandb.finish()\n"


@pytest.fixture
def writer(tmp_path):
    return Writer(tmp_path / "s", [GIVEN])


def configs(writer, *scripts, **env):
    """Return the config after each script, as text, so that 1000 differs from 1000.0."""
    output = attempt(writer, "import json, wandb\n" + SHOW.join([*scripts, ""]), arguments=TYPED, **env)
    return [repr({key: json.loads(line)[key] for key in GIVEN}) for line in output.splitlines()]


def test_the_config_holds_what_the_script_parsed(server, writer):
    ways = [
        PARSER + "args = p.parse_args(); wandb.init(config=args)",
        "wandb.init(config={**vars(args), 'more': 1})",
        f"wandb.init(config={DEFAULTS}); wandb.config.update(args)",
        "wandb.init()\nfor key, value in vars(args).items(): setattr(wandb.config, key, value)",
        "wandb.init(config=args); wandb.init(); wandb.config.update({'lr': 7})",
    ]
    assert configs(writer, *ways) == [repr(PARSED)] * len(ways)
    tracking.sync(writer.finish(), print)
    assert [run.config["tags"] for run in server.runs.values() if "tags" in run.config] == [["a", "b"]]


@pytest.mark.parametrize(
    "script",
    [
        f"import argparse; wandb.init(config=argparse.Namespace(**{DEFAULTS}))",
        f"import argparse; argparse.ArgumentParser().parse_known_args(); wandb.init(config={DEFAULTS})",
        PARSER + "wandb.init(config=p.parse_args([]))",
        "import sys; wandb.init(config={'lr': 9, 'hidden': [8], 'tokens': None, 'command': sys.argv})",
    ],
)
def test_the_sweeps_values_replace_defaults(writer, script):
    assert configs(writer, script) == [repr(GIVEN)]


def test_the_values_of_a_wandb_sweep_file_win_as_under_an_agent(writer):
    script = PARSER + "wandb.init(config=p.parse_args())"
    assert configs(writer, script, SWEEPER_AS_WANDB_AGENT="1") == [repr(GIVEN)]


def test_another_parser_in_another_module_keeps_its_types(writer):
    (writer.folder.path.parent / "options.py").write_text(
        "import sys\nword = lambda flag: sys.argv[sys.argv.index(flag) + 1]\n"
        "values = {'amp': word('--amp') == 'yes', 'fold': word('--fold')}"
    )
    assert configs(writer, "import options; wandb.init(config=options.values)") == [
        repr(GIVEN | {"amp": False, "fold": "3"})
    ]


def test_a_parsing_library_counts_as_reading_the_arguments(writer):
    script = """import os.path as path, click
@click.command(context_settings={"ignore_unknown_options": True, "allow_extra_args": True})
@click.option("--amp", type=bool)
def main(**options): wandb.init(config=options)
main(standalone_mode=False)"""
    assert configs(writer, script) == [repr(GIVEN | {"amp": False})]


def test_a_logged_artifact_can_be_read_back_also_by_the_next_attempt(server, writer):
    attempt(
        writer,
        """
        import pathlib, wandb
        run = wandb.init()
        for text, aliases in (("good", ["best"]), ("later", None)):
            pathlib.Path("w.txt").write_text(text)
            artifact = wandb.Artifact("model", "model", metadata={"is": text})
            artifact.add_file("w.txt")
            assert run.log_artifact(artifact, aliases=aliases).wait() is artifact
        assert (artifact.version, artifact.name) == ("v1", "model:v1")
        artifact.aliases.append("last")
        artifact.save()
        assert pathlib.Path(artifact.file()).read_text() == "later"
        assert run.use_artifact(artifact.qualified_name).metadata == {"is": "later"}
        tables = wandb.Artifact("scores", "result")
        tables.add(wandb.Table(["x"], [[1]]), "table")
        run.log_artifact(tables)
        assert run.use_artifact("scores:latest").get("table").data == [[1]]
        """,
        reason=Reason.NODE_LOST,
    )
    output = attempt(
        writer,
        """
        import pathlib, wandb
        run = wandb.init()
        for alias in ("best", "v0", "latest", "last"):
            print(pathlib.Path(run.use_artifact(f"model:{alias}").download(), "w.txt").read_text())
        print(open(run.use_artifact("model:best").get_entry("w.txt").download("here")).read())
        """,
    )
    assert output.split() == ["good", "good", "later", "later", "good"]
    assert not server.calls
    tracking.sync(writer.finish(), print)
    assert {version.files["w.txt"] for version in server.versions("model")} == {b"good", b"later"}


def test_runs_inside_a_run_finish_alone_and_keep_their_curves_apart(writer):
    attempt(
        writer,
        """
        import wandb
        outer = wandb.init()
        outer.log({"loss": 9})
        for fold in range(2):
            with wandb.init(settings=wandb.Settings(reinit="create_new")) as inner:
                inner.log({"loss": fold, "fold_loss": fold}, step=0)
            assert wandb.run is outer
        wandb.log({"loss": 0.5})
        again = wandb.init(reinit=True)
        assert again is wandb.run is not outer
        outer.finish()
        wandb.log({"test": 1}, step=0)
        wandb.finish()
        wandb.setup(wandb.Settings(reinit="create_new"))
        assert wandb.init() is not wandb.init()
        """,
    )
    assert curve(writer) == {
        0: {"loss": 9},
        1: {"run2/loss": 0, "fold_loss": 0},
        2: {"run3/loss": 1, "fold_loss": 1},
        3: {"loss": 0.5},
        4: {"test": 1},
    }
