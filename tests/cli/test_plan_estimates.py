"""What `plan` says of a sweep's time, and of what `run` would do about the money."""

import json

import pytest

from sweeper.app.plan import make_plan
from sweeper.app.request import Request
from sweeper.cli.plan import plan
from sweeper.errors import SweeperError
from tests.cloud.markets import row, sell, sign_up


@pytest.fixture
def said(project, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.chdir(project.path)
    project.code("def main(cfg): pass")

    def said(settings, as_json=False, **flags):
        config = {"minutes": 1, "sweeper": {"entry": "job:main", "grid": {"minutes": [20, 40]}} | settings}
        (project.path / "s.yaml").write_text(json.dumps(config))
        plan(Request("s.yaml", **flags), as_json)
        out = capsys.readouterr().out
        return json.loads(out) if as_json else out

    return said


TAKES = {"takes": {"gpu": "A100", "time": "${minutes}m"}}
CLOUD = {"clouds": "paperspace", "max_gpus": 1}


def test_takes_alone_gives_a_total(said):
    assert "Estimate on 1×A100: 1h 00m; its range is " in said(TAKES)
    assert [run.takes_s for run in make_plan(Request("s.yaml")).sweep.runs] == [1200, 2400]
    sell("paperspace", row("A100", 1), row("A10", 1), row("H100", 1))
    offers = {offer["card"]: offer for offer in said(TAKES | {"cloud": CLOUD}, as_json=True)["offers"]}
    assert {offer["basis"] for offer in offers.values()} == {"takes"}
    assert offers["A100"]["est_hours"] == pytest.approx(1 + 8 / 60)
    assert offers["H100"]["est_hours"] < offers["A100"]["est_hours"] < offers["A10"]["est_hours"]


def test_takes_on_a_cpu_holds_for_cpus_only(said):
    on_cpu = {"takes": {"gpu": "cpu", "time": "1h"}, "resources": {"per_gpu": 1}}
    estimate = said(on_cpu, as_json=True)["estimate"]
    assert (estimate["where"], estimate["est_hours"], estimate["basis"]) == ("here", 2, "takes")
    sell("paperspace", row("A100", 1))
    assert "name a GPU in sweeper.takes.gpu" in said(on_cpu | {"cloud": CLOUD})


def test_takes_changes_no_id(said):
    assert said(TAKES, as_json=True)["runs"] == said({}, as_json=True)["runs"]


@pytest.mark.parametrize(
    ("takes", "message"),
    [
        ({"gpu": "A1000", "time": "1h"}, r"s\.yaml: sweeper\.takes\.gpu: A1000 .* Did you mean A100"),
        ({"gpu": "A100", "time": 40}, r"s\.yaml: sweeper\.takes\.time: .* unit"),
        ({"gpu": "A100", "time": "0s"}, "greater than 0"),
        ({"time": "40m"}, r"sweeper\.takes\.gpu is missing"),
        ("40m", "should hold keys: gpu, time"),
    ],
)
def test_a_bad_takes_is_refused(said, takes, message):
    with pytest.raises(SweeperError, match=message):
        said({"takes": takes})


def test_without_an_estimate_one_line_says_how_to_get_one_if_it_bears_on_a_price(said):
    sell("paperspace", row("A100", 1))
    assert "estimate" not in said({})
    [line] = [line for line in said({"cloud": CLOUD}).splitlines() if "For an estimate" in line]
    assert all(way in line for way in ("sweeper.tflop", "sweeper.takes", "sweeper bench"))


def test_it_says_that_run_would_rent_only_if_it_would(said):
    sell("paperspace", row("A100", 1))

    def with_budget(usd):
        return said(TAKES | {"cloud": CLOUD | {"budget_usd": usd}}, cloud=True)

    assert "No cloud is set up" in with_budget(5) and "would rent" not in with_budget(5)
    sign_up("paperspace")
    assert "`run` would rent a cluster" in with_budget(5)
    assert "would not rent. s.yaml: the estimate is $1.13 and may reach $1.43" in with_budget(1.3)
