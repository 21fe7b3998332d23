"""What holds for a whole sweep is refused where its runs would need it to differ."""

from contextlib import nullcontext

import pytest

from sweeper.app.plan import make_plan
from sweeper.app.request import Request
from sweeper.config import check_pinning
from sweeper.errors import SweeperError


@pytest.mark.parametrize(
    ("section", "key"),
    [
        ("grid: {task: [acc, loss]}\nmetric: {name: '${task}', goal: minimize}", "metric.name"),
        ("include: [{n: 1}, {n: 2}]\nretries: ${n}", "retries"),
        ("grid: {n: [1, 2]}\nidentity: {version: '${n}'}", "identity.version"),
        (
            "grid: {n: 'interval(1, 9)'}\nusd_per_hour: ${n}\nsearch: {method: random, runs: 3}",
            "usd_per_hour",
        ),
    ],
)
def test_a_setting_that_differs_between_runs_is_refused(here, section, key):
    here.config("task: acc\nn: 1", section)
    assert f"s.yaml: sweeper.{key} is " in here.refusal()


def test_options_of_a_group_cannot_bring_different_entries(here):
    here.write("job.py", "def main(cfg): pass\ndef other(cfg): pass")
    for name in ("main", "other"):
        here.write(
            f"kind/{name}.yaml", f"# @package _global_\nwhich: {name}\nsweeper: {{entry: 'job:{name}'}}"
        )
    here.write("s.yaml", "defaults: [_self_, kind: main]")
    assert here.load("kind=other").settings.entry == "job:other"
    assert "sweeper.entry is job:main for one run and job:other for another" in here.refusal(
        "kind=main,other"
    )


def test_a_setting_may_follow_a_key_that_does_not_vary_and_a_label_any(here):
    here.config("x: 0\nn: 5", "grid: {x: [1, 2]}\nretries: ${n}\nname: from-${x}\ntimeout: ${x}m")
    sweep = here.load()
    assert (sweep.settings.retries, sweep.name, len(sweep.runs)) == (5, "from-1", 2)


@pytest.mark.parametrize(
    ("script", "refused"),
    [
        ("CUDA_VISIBLE_DEVICES=0 ./trainer", True),
        ("export CUDA_VISIBLE_DEVICES=$1 PYTHONPATH=.\npython job.py", True),
        ('export CUDA_VISIBLE_DEVICES="1"\npython -I job.py', True),
        ("export CUDA_VISIBLE_DEVICES=0 PYTHONPATH=.:$PYTHONPATH\npython job.py", False),
        ("# CUDA_VISIBLE_DEVICES=0\nCUDA_VISIBLE_DEVICES=-1 ./trainer", False),
        ("CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES:-0} ./trainer", False),
        ('echo "CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES"\n./trainer', False),
    ],
)
def test_a_script_that_chooses_a_gpu_is_refused_only_if_that_cannot_be_undone(here, script, refused):
    here.write("go.sh", script)
    sweep = here.load(config=None, command=["sh", "go.sh"])
    if refused:
        with pytest.raises(SweeperError, match=r"go\.sh sets CUDA_VISIBLE_DEVICES"):
            check_pinning(sweep)
    else:
        check_pinning(sweep)


def test_env_cannot_choose_a_gpu_for_another_program(here):
    check_pinning(here.load(config=None, command=["env", "CUDA_VISIBLE_DEVICES=0", "python", "job.py"]))
    with pytest.raises(SweeperError, match="the command sets CUDA_VISIBLE_DEVICES"):
        check_pinning(here.load(config=None, command=["env", "CUDA_VISIBLE_DEVICES=0", "true"]))


def test_hydras_env_set_may_hide_the_gpus_and_not_choose_one(here):
    here.config("hydra: {job: {env_set: {CUDA_VISIBLE_DEVICES: '${gpu}', OTHER: x}}}\ngpu: 0")
    assert here.one().env == {"OTHER": "x"}
    assert here.one("gpu=-1").env["CUDA_VISIBLE_DEVICES"] == "-1"


def test_a_multirun_within_each_run_is_refused(here):
    here.write("app.py", "import hydra\n@hydra.main(version_base=None)\ndef main(cfg): pass")
    here.config(section="command: [python, app.py, -m, '+seed=1,2']")
    assert "has -m and +seed=1,2" in here.refusal()
    assert here.load("sweeper.command=[python,app.py,-m,'+seed=1']").runs


@pytest.mark.parametrize(
    ("gpus", "refused"), [([], False), (["0"], False), (["1"], True), (["0", "1"], True)]
)
def test_choosing_a_gpu_is_let_pass_where_there_is_no_choice(here, monkeypatch, gpus, refused):
    monkeypatch.setattr("sweeper.engine.hardware.visible_gpus", lambda: gpus)
    with pytest.raises(SweeperError, match="sets CUDA_VISIBLE_DEVICES") if refused else nullcontext():
        assert make_plan(Request(None, command=["env", "CUDA_VISIBLE_DEVICES=0", "true"])).sweep.runs
