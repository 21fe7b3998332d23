"""`best` names the runs of the config that the ranking puts first."""

import json
import math
from functools import partial

import pytest

import sweeper
from sweeper.app.selecting import select
from sweeper.cli.logs import logs
from sweeper.cli.show import show
from sweeper.cli.status import status
from sweeper.cli.steer import redo, stop_runs
from sweeper.errors import SweeperError
from sweeper.store.results import Results
from tests.folders import Writer

LUCKY = {(1, 0): 0.1, (1, 1): 0.9, (2, 0): 0.3, (2, 1): 0.4}  # by lr and seed


def sweep(tmp_path, values, name="loss", **settings):
    writer = Writer(tmp_path / "s", [{"lr": lr, "seed": seed} for lr, seed in values], **settings)
    for run, value in zip(writer.runs, values.values(), strict=True):
        if value is not None:
            writer.attempt(run, [{name: value}], output=f"log of {run.label}\n")
            writer.folder.run_dir(run.id).mkdir()
            (writer.folder.run_dir(run.id) / "model.pt").touch()
    return writer.finish()


def test_the_best_config_is_not_the_luckiest_seed(tmp_path):
    folder = sweep(tmp_path, LUCKY, metric={"name": "loss"})
    loaded, results = sweeper.load(folder.path), Results(folder, all=True)
    best = loaded.best_config()
    assert loaded.best()[0].params == {"lr": 1, "seed": 0}
    assert (best.params, best.config, best.mean) == ({"lr": 2}, {"lr": 2, "seed": 0}, pytest.approx(0.35))
    assert "cannot be told from the best" in best.verdict
    assert [run.id for run in select(results, ["best"])] == [run.id for run in best.runs]
    assert [run.label for run in select(results, ["best", "seed=1"])] == ["lr=2 seed=1"]


def test_the_commands_take_it(tmp_path, capsys):
    path = str(sweep(tmp_path, LUCKY).path)
    show(path, ["best"], False)
    out, err = capsys.readouterr()
    assert out.count("files/model.pt") == out.count("train:main") == 2 and "lr=1" not in out
    assert err.startswith("Best (lowest loss, a guess): lr=2, with 0.350 ± 0.071 over 2 runs.")
    show(path, ["best"], True)
    assert [run["params"]["lr"] for run in json.loads(capsys.readouterr().out)["runs"]] == [2, 2]
    status(path, False, True, ["best"])
    assert [run["params"]["lr"] for run in json.loads(capsys.readouterr().out)["runs"]] == [2, 2]
    logs(path, ["best"], False)
    assert [line for line in capsys.readouterr().out.splitlines() if line.startswith("log")] == [
        "log of lr=2 seed=0",
        "log of lr=2 seed=1",
    ]


@pytest.mark.parametrize(
    ("values", "name", "why"),
    [
        ({(1, 0): None, (2, 0): None}, "loss", "It has 2 waiting"),
        ({(1, 0): 0.5, (2, 0): 0.5, (3, 0): 0.7}, "loss", "2 configs share the first place"),
        ({(1, 0): math.nan, (1, 1): 0.1}, "loss", "loss is NaN"),
        (LUCKY, "frobs", "has no best config"),
    ],
)
def test_there_is_no_best_where_the_ranking_has_none(tmp_path, values, name, why):
    folder = sweep(tmp_path, values, name)
    with pytest.raises(SweeperError, match=why):
        select(Results(folder), ["best"])
    with pytest.raises(SweeperError, match=why):
        sweeper.load(folder.path).best_config()


@pytest.mark.parametrize("command", [stop_runs, partial(redo, old_code=False)])
def test_a_guess_stops_and_sets_aside_no_run(tmp_path, command):
    with pytest.raises(SweeperError, match="is a guess, so `best` may not"):
        command(str(sweep(tmp_path, LUCKY).path), ["best"])
