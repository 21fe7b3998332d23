"""`sweeper export` gives a file that plans the same runs."""

import json
import subprocess
from pathlib import Path

import pytest
import yaml

from sweeper.app.export import export
from sweeper.errors import SweeperError
from sweeper.store.placeholders import fill_arguments
from sweeper.store.results import Results
from tests.app.sweeps import FILES, ids, planned, ran, write

MORE = {
    "zip.yaml": """
        {a: 0, b: 0, c: x, sweeper: {entry: "job:main", grid: {a: [1, 2, 3], b: [4, 5, 6], c: [x, y]},
         zip: [[a, b]], exclude: [{a: 1, c: y}, {a: 3, c: x}], include: [{a: 9, +d: 1}]}}
    """,
    "branches.yaml": """
        opt: sgd
        momentum: 0.0
        beta: 0.9
        sweeper:
          command: [python, t.py]
          grid:
            - {opt: [sgd], momentum: "interval(0, 0.99)"}
            - {opt: [adam], beta: "tag(log, interval(0.8, 0.999))"}
          metric: {name: loss}
          search: {runs: 4, method: random}
    """,
    "bayes.yaml": """
        program: t.py
        method: random
        run_cap: 3
        parameters: {lr: {distribution: q_normal, mu: 1, sigma: 2, q: 0.5}, n: {min: 1, max: 9}, k: {value: 1}}
    """,
    "now.yaml": """
        {lr: 1, out: "runs/${now:%H%M%S%f}", 3: three, sweeper: {command: [python, t.py, "--x=${lr}"], args: none}}
    """,
}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(FILES | MORE)


def again(plan, *words):
    exported = export(Results(plan.folder, all=bool(words)), words)
    Path("exported.yaml").write_text(exported.text)
    return planned("exported.yaml"), exported


def arguments(plan):
    return {run.id: run.argv for run in plan.sweep.runs}


@pytest.mark.parametrize(
    "line",
    [
        "-- python t.py --lr=1e-3,1E-4,.5,1.,+2 --epochs 3 --fast",
        "-- python t.py --a=no,yes,null,~,on,1_000,0x10,007,2020-01-01,16:00,= --b=TRUE,fAlse --v=1.1,1.10",
        r"""-- python t.py '--a=${x},\${y},???' '--b=a\,b' '--c=[1,2],{k: v}' '${HOME}' '--d=# é: "q"' --e=""",
        r"-- python t.py 'lr:choice(0.1,0.5)' --opt 'choice(a,b)' 'x\choice(p,q)/choice(1,2)' '--m=choice(u,v)'",
        "-- python t.py --hidden 64 32 --learning-rate=1,2 --model.width=2,4 --defaults=1 --sweeper=3 --lr=1 --lr=2",
        "-- python t.py --out '${sweeper:run_dir}/a' --shift -1e-3,2 --seed=range(3) --method=grid --program=x",
        "lr=3 extra=1,2 sweeper.retries=0 'sweeper.zip=[[a,b]]' -- python t.py --lr=1,2 --a=1,2 --b=3,4",
        "s.yaml",
        "s.yaml lr=1e-2,3e-2 epochs=5 +note=no",
        "s.yaml -- python job.py --flag",
        "zip.yaml",
        "zip.yaml a=2,3",
        "w.yaml",
        "w.yaml lr=5 opt.name=sgd,adam",
    ],
)
def test_the_file_has_the_same_ids_arguments_and_folder(line):
    plan = ran(line)
    new, exported = again(plan)
    assert arguments(new) == arguments(plan)
    assert all(
        a.params.items() <= b.params.items() for a, b in zip(new.sweep.runs, plan.sweep.runs, strict=True)
    )
    assert (new.folder, new.is_over, exported.notes) == (plan.folder, True, [])
    assert new.sweep.settings.retries == plan.sweep.settings.retries


def test_a_typed_sweep_reads_as_a_config():
    assert again(ran("-- python t.py --lr=1e-3,0.1 --epochs 3"))[1].text == (
        "lr: 1e-3\nepochs: 3\nsweeper:\n  name: t\n  command: [python, t.py, '--lr=${lr}', --epochs, '${epochs}']\n"
        "  args: inline\n  grid:\n    lr: [1e-3, 0.1]\n"
    )


@pytest.mark.parametrize(
    ("line", "flags"),
    [
        ("lr=1,2 model.width=3", {"entry": "job:main"}),
        ("s.yaml", {"count": 3}),
        ("now.yaml lr=1,2", {}),
        ("-- python app.py -m lr=1,2 model=cnn +extra=1", {}),
        ("-- python app.py -m model=mlp,cnn lr=3", {}),
        ("conf/config.yaml model=mlp,cnn", {"entry": "job:main"}),
    ],
)
@pytest.mark.slow
def test_other_kinds_keep_their_ids(line, flags):
    plan = ran(line, **flags)
    new, exported = again(plan)
    assert (ids(new), exported.notes) == (ids(plan), [])


@pytest.mark.parametrize(
    ("line", "count"),
    [
        ("branches.yaml", None),
        ("bayes.yaml", 5),
        (
            "sweeper.search.method=random -- python t.py '--lr=tag(log,interval(1e-5,0.1))' "
            "'--n=int(interval(1,9))' '--k=range(0.1,0.5,0.1)' '--w=range(2,9,3)' --o=a,b",
            4,
        ),
    ],
)
@pytest.mark.slow
def test_a_search_stays_the_same_search(line, count):
    plan = ran(line, count=count)
    new, exported = again(plan)
    assert (new.sweep.space, ids(new), exported.notes) == (plan.sweep.space, ids(plan), [])
    assert new.sweep.settings.search == plan.sweep.settings.search


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("s.yaml", "s"),
        ("-- python t.py --lr=1e-3,0.1 --seed=0,1 --epochs=2", "t"),
        ("-- python app.py lr=1,2 model=mlp seed=0,1 +epochs=2", "config"),
    ],
)
@pytest.mark.slow
def test_follow_ups_and_the_winner(line, name):
    ran(line)
    ran(f"{name} seed=0,1,2", top=1)
    plan = ran(f"{name} epochs=9", top=1)
    new, exported = again(plan)
    assert (ids(new), new.is_over, exported.notes) == (ids(plan), True, [])
    assert name == "config" or arguments(new) == arguments(plan)


@pytest.mark.parametrize(
    ("line", "lr"),
    [
        ("s.yaml", 1e-3),
        ("-- python t.py --lr=0.1,0.01 --seed=0,1", 0.01),
        ("-- python app.py lr=2,1 model=cnn seed=0,1", 1),
    ],
)
@pytest.mark.slow
def test_the_best_config_is_a_file_of_its_own(line, lr):
    plan = ran(line)
    new, exported = again(plan, "best")
    assert ids(new) == sorted(run.id for run in plan.sweep.runs if run.params["lr"] == lr)
    document = yaml.safe_load(exported.text)
    assert (float(document["lr"]), document["sweeper"]["grid"]) == (lr, {"seed": [0, 1]})
    assert new.folder != plan.folder


@pytest.mark.parametrize("line", ["w.yaml", "bayes.yaml", "branches.yaml", "-- python app.py model=mlp,cnn"])
@pytest.mark.slow
def test_one_run_has_no_axes(line):
    plan = ran(line)
    new, exported = again(plan, plan.sweep.runs[-1].id)
    assert (ids(new), new.sweep.axes, exported.notes) == ([plan.sweep.runs[-1].id], (), [])


@pytest.mark.parametrize("config", ["s.yaml", "zip.yaml", "w.yaml"])
@pytest.mark.parametrize("text", [None, "", "{other: 1, sweeper: {entry: 'job:main'}}"])
@pytest.mark.slow
def test_a_config_that_is_gone_or_edited_comes_from_the_folder(config, text):
    plan = ran(config)
    Path(config).unlink() if text is None else Path(config).write_text(text)
    new, exported = again(plan)
    assert arguments(new) == arguments(plan)
    assert "no longer gives these runs" in exported.notes[0]


def test_a_run_that_has_left_a_typed_grid():
    first = ran("-- python t.py --lr=1e-3,2 --hidden 64 32")
    ran("t lr=7")
    run = first.sweep.runs[0]
    assert arguments(again(first, run.id)[0]) == {run.id: run.argv}


def test_a_sweep_from_anothers_best():
    ran("s.yaml")
    plan = ran("-- python job.py --weights '${from:lr}'", from_sweep="s", top=1)
    assert arguments(again(plan)[0]) == arguments(plan)


def test_no_file_is_given_that_would_plan_other_runs():
    write({"data.txt": "1"})
    plan = ran("s.yaml sweeper.identity.files=[data.txt]")
    write({"data.txt": "2"})
    with pytest.raises(SweeperError, match="cannot be written as one config file"):
        again(plan)


@pytest.mark.slow
def test_a_url_to_notify_is_left_out():
    Path("s.yaml").write_text(Path("s.yaml").read_text() + "  notify: json://127.0.0.1:9/hush\n")
    assert "hush" not in again(ran("s.yaml"))[1].text


def test_an_inline_file_names_a_key_that_it_lacks():
    write({"i.yaml": "{lr: 1, sweeper: {args: inline, command: [python, t.py, '--lr=${lrr}']}}"})
    with pytest.raises(SweeperError, match=r"i.yaml: sweeper.command refers to \$\{lrr\}.*Did you mean lr\?"):
        planned("i.yaml")


@pytest.mark.slow
def test_an_optuna_app_is_still_started_as_its_script():
    sweeper = "hydra: {sweeper: {n_trials: 2, params: {lr: 'interval(0,1)'}}}"
    write({"conf/o.yaml": f"defaults: [config, {{override hydra/sweeper: optuna}}, _self_]\n{sweeper}"})
    plan = ran("-- python app.py -m -cn o")
    assert again(plan)[0].sweep.space == plan.sweep.space
    (run,) = again(plan, plan.sweep.runs[1].id)[0].sweep.runs
    assert (run.id, run.env["SWEEPER_AS_SCRIPT"]) == (plan.sweep.runs[1].id, "1")


@pytest.mark.slow
@pytest.mark.parametrize("program", ["python app.py", "bash run.sh"])
@pytest.mark.parametrize("models", ["cnn", "mlp,cnn"])
def test_a_hydra_app_composes_the_same_config_from_the_file(program, models):
    printing = (
        "import json, omegaconf; print(json.dumps(omegaconf.OmegaConf.to_container(cfg, resolve=True)))"
    )
    write({"run.sh": 'python app.py "$@"', "app.py": FILES["app.py"].replace("pass", printing)})
    plan = ran(f"-- {program} -m model={models} lr=1e-3 +extra=1")
    new, run = again(plan)[0], plan.sweep.runs[-1]
    argv = fill_arguments(
        arguments(new)[run.id], str(Path("sweeps/s/runs/a/files").absolute()), str(Path.cwd())
    )
    assert json.loads(subprocess.check_output(argv)) == run.config
