"""The config that is called best is the true best, whatever was pruned, stopped, extended, redone or cleaned."""

import itertools
import math
import statistics
import tempfile
from contextlib import chdir, suppress
from pathlib import Path

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

import sweeper
from sweeper.app import clean
from sweeper.app.plan import make_plan
from sweeper.app.request import Request
from sweeper.engine.ledger import Ledger
from sweeper.engine.messages import Ending, Status
from sweeper.errors import SweeperError
from sweeper.model import Reason, State, Usage
from sweeper.report.notices import about_the_metric
from sweeper.report.ranking.evidence import Standing, weigh
from sweeper.report.ranking.leaderboard import ranked
from sweeper.store import grids, steering
from sweeper.store.jsonl import Appender, write_json
from sweeper.store.results import Results
from sweeper.worker import searching


def configure(values, **section):
    Path("s.yaml").write_text(yaml.safe_dump(values | {"sweeper": {"entry": "json:loads"} | section}))


def run(rows, *overrides, most=None, **options):
    """Play `sweeper run` with the real plan, guide and ledger. `rows(config)` gives a run's (step, values) pairs."""
    plan = make_plan(Request("s.yaml", list(overrides), local=True, **options))
    (folder := plan.folder).create()
    grids.save(folder, plan.sweep)
    ledger = Ledger(folder, "s", retries=0)
    ledger.write("steered", grid=grids.paths(folder)[-1].stem, requests=[], code=None)
    ledger.write("retry", runs=list(plan.sweep.revived), attempts=plan.sweep.revived)
    guide = searching.guide(plan.sweep, folder, ledger.proposed, print)
    runs = {one.id: one for one in plan.sweep.runs}
    queue = [one.run for one in Results(folder).remaining().to_do]
    for one in itertools.islice(queue, most):
        name, _ = ledger.begin(one, machine="m", gpus=[])
        log, reason, step, values = Appender(folder.attempt(one.id, name).metrics), Reason.DONE, None, {}
        if total := one.config.get("loop"):
            log.append({"t": 0, "loop": total, "first": 0, "resumable": False})
        for step, values in rows(one.config):
            log.append({"t": 0, "step": step, "values": values})
            if guide and not guide.keep(one.id, step):
                reason = Reason.PRUNED
                break
        log.close()
        folder.run_dir(one.id).mkdir(exist_ok=True)
        (folder.run_dir(one.id) / "model.pt").write_text(repr(values))
        ledger.end(
            one, Ending(Reason.CRASHED if step is None else reason, Status(name, Usage(), step, values))
        )
        if guide:
            guide.ended(one.id)
            ledger.write("retry", runs=list(back := guide.returning(one.id)), attempts=back)
            queue += [runs[run_id] for run_id in back]
    return Results(folder)


def flat(value, steps=9, name="loss"):
    return lambda config: [(step, {name: value(config)}) for step in range(config.get("epochs", steps))]


def states(results):
    return "".join(one.state[0] for one in results.runs)


@pytest.mark.parametrize(
    ("name", "best"),
    [
        ("val_acc", 9),
        ("eval/f1", 9),
        ("episodic_return", 9),
        ("top1_error", 1),
        ("dice_loss", 1),
        ("val_loss", 1),
    ],
)
def test_an_unstated_goal_follows_a_conventional_name(name, best):
    configure({"w": 0}, grid={"w": [1, 9]}, metric={"name": name})
    ranking = ranked(run(flat(lambda config: config["w"], name=name)))
    assert (ranking.best.params, ranking.guessed) == ({"w": best}, False)


def test_a_goal_is_not_handed_on_to_another_metric():
    configure({"w": 0}, metric={"name": "loss", "goal": "minimize"})

    def goal(*overrides):
        return make_plan(Request("s.yaml", list(overrides))).sweep.settings.metric.goal

    assert goal("sweeper.metric.name=acc") == "maximize"
    assert (
        goal("sweeper.metric.goal=minimize", "sweeper.metric.name=acc")
        == goal("sweeper.metric.name=x")
        == "minimize"
    )


@pytest.mark.parametrize(
    "name", ["quality", "neg_mean_squared_error", "acc_gap", "reward_error", "lpips_score", "steps_to_reward"]
)
def test_where_the_name_says_nothing_the_goal_is_asked_for_or_said_to_be_assumed(name):
    configure({"w": 0, "seed": 0}, grid={"w": [1, 9], "seed": [0, 1, 2]}, metric={"name": name})
    for acts in ("early_stop={}", "search={runs:3}", "metric.target=1"):
        with pytest.raises(
            SweeperError, match=f"s.yaml: .* lower or a higher {name} .* sweeper.metric.goal="
        ):
            make_plan(Request("s.yaml", [f"sweeper.{acts}"]))
    results = run(flat(lambda config: config["w"] + config["seed"] / 99, name=name))
    assert about_the_metric(results, ranked(results))[0].startswith(f"Assumed: a lower {name} is better.")
    assert weigh(ranked(results)).standings == [Standing.BEST, Standing.NO_GOAL]


def test_a_wandb_file_keeps_wandbs_default():
    Path("train.py").touch()
    Path("w.yaml").write_text(
        "{program: train.py, method: bayes, run_cap: 2, metric: {name: acc}, parameters: {w: {values: [1, 2]}}}"
    )
    assert make_plan(Request("w.yaml")).sweep.settings.metric.goal == "minimize"


@pytest.mark.parametrize("keys", [["training.seed"], ["random_seed"], ["data.seed", "seed_everything"]])
def test_any_seed_is_averaged_over(keys):
    zipped = {"zip": [keys]} if keys[1:] else {}
    values = {"lr": 0, "training": {"seed": 0}, "data": {"seed": 0}, "random_seed": 0, "seed_everything": 0}
    configure(values, grid={"lr": [1, 2]} | {key: [0, 1, 2] for key in keys}, **zipped)
    losses = {1: iter([0.5, 0.49, 0.51]), 2: iter([0.2, 0.8, 0.8])}
    best = ranked(run(flat(lambda config: next(losses[config["lr"]]), steps=1))).best
    assert (best.params, best.count) == ({"lr": 1}, 3)


@pytest.mark.parametrize(("stopped", "best"), [([1, 2], 1), ([1], 2)])
def test_a_seed_that_is_stopped_counts_as_lost_unless_most_configs_lack_it(stopped, best):
    configure({"w": 0, "seed": 0}, grid={"seed": [0, 1, 2], "w": [9, 1, 2]}, metric={"name": "loss"})
    rows = flat(lambda config: config["w"] + config["seed"] / 99)
    results = run(rows, most=7)
    ids = [one.id for one in results.runs[7:] if one.run.params["w"] in stopped]
    write_json(*steering.draft(results.folder, "stop", ids, results.history.sessions))
    assert ranked(run(rows)).best.params == {"w": best}
    assert 1 in {config.params["w"] for config in clean.plan(results.folder, 1).best}


def test_identical_results_have_no_winner_and_the_axis_is_named():
    configure({"lr": 0, "w": 0}, grid={"lr": [1, 2], "w": [1, 2]}, metric={"name": "loss"})
    results = run(flat(lambda config: config["w"]))
    evidence = weigh(ranked(results))
    assert evidence.standings[:2] == [Standing.TIED] * 2 and evidence.verdict.startswith("There is no winner")
    (notice,) = about_the_metric(results, ranked(results))
    assert notice.endswith("Does lr reach the program?")


def test_another_length_gets_no_verdict_and_is_marked_in_the_exports_as_is_an_extended_run():
    grid = {"w": [1, 2], "seed": [0, 1, 2]}
    configure(
        {"w": 0, "seed": 0, "epochs": 2}, grid=grid, metric={"name": "loss"}, identity={"extend": "epochs"}
    )
    rows = flat(lambda config: config["w"] / config["epochs"] + config["seed"] / 99)
    assert weigh(ranked(run(rows))).standings[1] is Standing.WORSE
    verdict = weigh(ranked(run(rows, "epochs=4", top=1))).verdict
    assert verdict == "No verdict on 1 config, whose results and the best's differ in length."
    loaded = sweeper.load("s")
    assert list(loaded.summary().note) == ["3 extended", "3 of another length"]
    assert list(loaded.runs().sort_values("w").note) == ["extended"] * 3 + ["of another length"] * 3


def test_nan_loses_at_the_first_rung_even_to_nan():
    configure({"lr": 0}, grid={"lr": [3, 2, 0, 1]}, metric={"name": "loss"}, early_stop={"min_steps": 2})
    assert states(run(flat(lambda config: math.nan if config["lr"] else 1))) == "ppdp"


def by_batch(epochs=lambda batch: 12, logs_epoch=True):
    """At equal progress a smaller batch is better, and each is logged against the optimizer's step."""

    def rows(config):
        batch = config["batch"]
        for epoch in range(count := epochs(batch)):
            values = {"loss": count / (epoch + 1) + batch / 10_000} | ({"epoch": epoch} if logs_epoch else {})
            yield (epoch + 1) * 1024 // batch - 1, values

    return rows


@pytest.mark.parametrize("rule", [{}, {"min_steps": 16}])
@pytest.mark.parametrize("order", list(itertools.permutations([16, 64, 256])))
@pytest.mark.parametrize(
    "rows",
    [by_batch(), by_batch(logs_epoch=False), by_batch(lambda batch: 12 * batch // 16)],
    ids=["equal epochs", "no epoch is logged", "equal steps"],
)
def test_rungs_compare_equal_progress_when_the_batch_size_is_an_axis(rows, order, rule):
    configure({"batch": 0}, grid={"batch": list(order)}, metric={"name": "loss"}, early_stop=rule)
    assert ranked(run(rows)).best.params == {"batch": 16}


@pytest.mark.parametrize("logs_epoch", [True, False])
def test_runs_of_other_batch_sizes_are_still_pruned(logs_epoch):
    configure(
        {"batch": 0, "a": 0},
        grid={"a": [1, 2], "batch": [16, 64, 256]},
        metric={"name": "loss"},
        early_stop={},
    )
    assert states(run(by_batch(logs_epoch=logs_epoch)))[-2:] == "pp"


@pytest.mark.parametrize("rule", [{}, {"min_steps": 20}])
@pytest.mark.parametrize("loops", [(60, 60), (60, 240), (240, 60)])
def test_loops_of_steps_are_compared_at_the_same_share_whatever_the_axes_are_called(loops, rule):
    grid = {"n_steps": [32, 64, 16], "loop": [*loops, 60]}
    configure(
        {"n_steps": 0, "loop": 0}, grid=grid, zip=[list(grid)], metric={"name": "loss"}, early_stop=rule
    )

    def rows(config):
        return [
            (step, {"loss": config["loop"] / (step + 1) + 1 / config["n_steps"]})
            for step in range(config["loop"])
        ]

    assert states(run(rows)) == "ddp"


def test_runs_come_back_when_the_goal_or_the_rule_would_not_have_pruned_them():
    metric = {"name": "gain", "goal": "minimize"}
    configure({"q": 0}, grid={"q": [1, 2, 3, 9]}, metric=metric, early_stop={"min_steps": 2, "eta": 4})
    rows = flat(lambda config: config["q"], name="gain")
    assert states(run(rows)) == states(run(rows)) == "dppp"
    flipped = run(rows, "sweeper.metric.goal=maximize")
    assert states(flipped) == "dpdd" and ranked(flipped).best.params == {"q": 9}
    assert states(run(rows, "~sweeper.early_stop")) == "dddd"


LOSSES = {
    "steady": [0.99, 1.0, 1.01, 1.0, 1.0],
    "lucky": [0.5, 0.51, 4.99, 0.52, 0.53],
    "late": [2.2, 0.2, 0.1, 0, 0],
}


@pytest.mark.parametrize("order", list(itertools.permutations(LOSSES)))
def test_a_configs_seeds_are_judged_together(order):
    grid = {"m": list(order), "seed": [0, 1, 2]}
    configure({"m": "", "seed": 0}, grid=grid, metric={"name": "loss"}, early_stop={"eta": 2, "min_steps": 2})
    best = ranked(run(flat(lambda config: LOSSES[config["m"]][config["seed"]]))).best
    assert (best.params, best.count) == ({"m": "late"}, 3)


# The property test's job. Its true results are known, and their order changes with the seeds and the length.
def truth(job, m, seed, epochs):
    return (
        job * 7919 + m * 104_729 + seed * seed * 1_299_709 + epochs * m * 15_485_863
    ) % 1009 / 1009 + m / 1e6


RUNS = st.tuples(st.integers(0, 3), st.integers(0, 2))
ACTIONS = st.one_of(
    st.tuples(st.just("run"), st.sampled_from([3, 6]), st.booleans(), st.sampled_from([None, None, 1, 5, 8])),
    st.tuples(st.just("top"), st.integers(1, 2), st.sampled_from(["epochs=6", "epochs=9", "seed=range(5)"])),
    st.tuples(st.sampled_from(["stop", "redo", "fail"]), RUNS),
    st.tuples(st.just("clean")),
)


def check(job, results):
    """The best config has the best true mean among those that have its seeds and length, and has its files."""
    ranking = ranked(results)
    if not (best := ranking.best):
        return

    def basis(config):
        return [(one.run.config["seed"], one.length or one.run.extent) for one in config.done]

    def true_mean(config):
        return statistics.mean(truth(job, config.params["m"], *run) for run in basis(config))

    assert best.mean == pytest.approx(true_mean(best))
    lost = {one.run.config["seed"] for one in best.runs if one.state in (State.PRUNED, State.FAILED)}
    for other, standing in list(zip(ranking.configs, weigh(ranking).standings, strict=True))[1:]:
        if other.count and basis(other) == basis(best):
            assert true_mean(best) <= true_mean(other)
        if other.count == len(other.runs):  # a config that lost a seed is never put before one that has it
            assert lost.isdisjoint(seed for seed, _ in basis(other))
        if standing in (Standing.WORSE, Standing.CLOSE):
            assert len({length for _, length in (*basis(best), *basis(other))}) == 1
    for finished in sweeper.load("s").best(99):
        with suppress(SweeperError):  # files are the result's, or are refused
            assert (finished.dir / "model.pt").read_text() == repr(finished.metrics)


@settings(max_examples=30)
@given(st.integers(0, 99), st.lists(ACTIONS, min_size=3, max_size=8))
@example(1, [("run", 3, False, None), ("top", 2, "epochs=9"), ("run", 3, False, None), ("clean",)])
def test_the_config_called_best_is_the_true_best_and_its_files_exist(job, actions):
    failing, past_bests = set(), {}

    def rows(config):
        loss = truth(job, config["m"], config["seed"], config["epochs"])
        return [(step, {"loss": loss}) for step in range(config["epochs"])] * (
            (config["m"], config["seed"]) not in failing
        )

    with tempfile.TemporaryDirectory(dir=".") as directory, chdir(directory):
        grid = {"m": [0, 1, 2, 3], "seed": [0, 1, 2]}
        configure(
            {"m": 0, "seed": 0, "epochs": 3},
            grid=grid,
            metric={"name": "loss"},
            identity={"extend": "epochs"},
        )
        results = run(rows, most=4)
        for kind, *about in actions:
            folder = results.folder
            named = [one for one in results.runs if [(one.run.config["m"], one.run.config["seed"])] == about]
            if kind == "run":
                epochs, prunes, most = about
                run(rows, f"epochs={epochs}", *["sweeper.early_stop={min_steps:1,eta:2}"] * prunes, most=most)
            elif kind == "top" and ranked(results).best:
                run(rows, about[1], top=about[0])
            elif kind == "fail":
                failing.add(about[0])
            elif kind == "redo" or (kind == "stop" and named and named[0].state is State.WAITING):
                write_json(*steering.draft(folder, kind, [one.id for one in named], results.history.sessions))
            elif kind == "clean":
                models = [folder.run_dir(one.id) / "model.pt" for best in past_bests.values() for one in best]
                there = [model for model in models if model.exists()]
                clean.carry_out(clean.plan(folder, 1))
                assert all(model.exists() for model in there)
            check(job, results := Results(folder))
            # A length's best stays its best until more is learned at that length.
            lengths = {one.length or one.run.extent for one in results.runs}
            is_new = kind in ("redo", "stop") or "seed=range(5)" in about
            past_bests = {} if is_new else {at: runs for at, runs in past_bests.items() if at not in lengths}
            if best := ranked(results).best:
                past_bests[best.done[0].length or best.done[0].run.extent] = best.done
