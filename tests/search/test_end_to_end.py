"""Searches with real runs: through the command, in stacks, and with several workers."""

import pytest

import sweeper
from sweeper.model import Outcome
from tests.standins.pool import control
from tests.workers.rig import Team

ONE_EACH = {"resources": {"cpus": 1, "per_gpu": 1, "gpus": 0}}
LOSS = {"name": "loss", "goal": "minimize"}

# A run that is due to lose waits at its rung until it is pruned. Each step's sum is right only if it is taken once.
WAITER = """
    import os, time, sweeper
    def train(cfg):
        state, is_first = {"total": 0}, not os.path.exists(f"began-{cfg.x}")
        open(f"began-{cfg.x}", "w").close()
        while cfg.x > 1 and not os.path.exists(f"judged-{cfg.x - 1:g}"):
            time.sleep(0.02)
        for step in sweeper.steps(300, state=state):
            state["total"] += step
            sweeper.log(loss=cfg.x, total=state["total"])
            time.sleep(0.2 * (is_first and cfg.x > 1 and step > 1))
    def main(cfg):
        try:
            train(cfg)
        finally:
            open(f"judged-{cfg.x:g}", "w").close()
"""


@pytest.fixture
def team(project, monkeypatch):
    yield (made := Team(project, monkeypatch))
    made.close()


def waiter(project):
    project.code(WAITER)
    search = {"runs": 3, "start": [{"x": x} for x in (1, 2, 3)]}
    rule = {"rungs": [2], "eta": 2.5}  # of two runs one goes on, and of three two do
    project.config(
        {"x": 0}, grid={"x": "interval(0,9)"}, metric=LOSS, search=search, early_stop=rule, **ONE_EACH
    )


def test_a_promoted_run_goes_on_from_where_it_waited(project):
    waiter(project)
    assert "x=2.0 comes back" in control(project)[1]
    run = project.by("x")[2]
    assert [attempt.reason for attempt in run.attempts] == ["pruned", "done"]
    resumed = project.folder.attempt(run.id, run.attempts[1].name).metrics.read_text()
    assert '"step":0,' not in resumed and '"step":299,' in resumed and run.metrics["total"] == sum(range(300))
    assert project.by("x")[3].state == "pruned"


def test_a_worker_promotes_a_run_that_another_has_pruned(project, team):
    waiter(project)
    start = team.prepare()
    assert {worker.result() for worker in [team.add(start) for _ in range(2)]} == {Outcome.FINISHED}
    assert {x: run.state for x, run in project.by("x").items()} == {1: "done", 2: "done", 3: "pruned"}
    assert project.by("x")[2].metrics["total"] == sum(range(300))


BRANCHES = [{"opt": ["sgd"], "x": "interval(0,1)"}, {"opt": ["adam"], "y": "interval(0,1)"}]
VALUES = {"opt": "sgd", "x": 0.5, "y": 0.5, "seed": 0}


def test_workers_share_a_second_search_with_branches_seeds_and_a_budget(project, team):
    project.code("def main(cfg): return cfg.x + cfg.y + cfg.seed / 100")
    project.config(VALUES, grid={"x": [0.1, 0.9]}, metric=LOSS, **ONE_EACH)
    team.alone().result()
    search = {"runs": 10, "repeats": 2, "time": "1h", "cost": "time", "start": "config"}
    project.config(VALUES, grid=BRANCHES, metric=LOSS, search=search, **ONE_EACH)
    start = team.prepare()
    assert {worker.result() for worker in [team.add(start) for _ in range(3)]} == {Outcome.FINISHED}
    results = project.results()
    assert results.state == "finished" and [len(run.attempts) for run in results.runs] == [1] * 12
    assert sweeper.load(project.folder.path).summary().runs[0] == 2


def test_workers_stop_when_their_dollars_are_spent(project, team):
    project.code("def main(cfg): return cfg.x")
    money = {"usd_per_hour": 3600, "search": {"usd": 8}}
    project.config(VALUES, grid={"x": "interval(0,1)"}, metric=LOSS, **money, **ONE_EACH)
    start = team.prepare()
    assert {worker.result() for worker in [team.add(start) for _ in range(2)]} == {Outcome.FINISHED}
    assert project.results().state == "finished" and {run.state for run in project.results().runs} == {"done"}
    assert project.sweeper("plan", "s.yaml").endswith("Nothing is left for `run` to train.\n")


@pytest.mark.slow
def test_a_stacked_search_with_a_front_learns_from_older_code_without_ranking_it(project):
    code = """
        import sweeper
        def main(cfgs):
            sweeper.log(loss=[SCALE * (cfg.x + cfg.y) for cfg in cfgs], size=[1 - cfg.x for cfg in cfgs])
    """
    stacks = {"stack": ["x", "y", "seed"], "stack_size": 4, **ONE_EACH}
    project.code(code.replace("SCALE", "-1"))
    project.config(VALUES, grid={"x": [0.1, 0.9]}, metric=LOSS, **stacks)
    project.run()
    search = {"runs": 12, "repeats": 2, "objectives": [LOSS, {"name": "size", "goal": "minimize"}]}
    project.config(VALUES, grid=BRANCHES, search=search, **stacks)
    assert [run["state"] for run in project.json("plan", "s.yaml")["runs"]].count("done") == 2

    project.code(code.replace("SCALE", "1"))
    assert project.json("plan", "s.yaml")["search"]["learns_from"] == 2
    said = project.run()
    assert "Older code made 2 runs" in said and "Front" in said
    runs = project.results().runs
    assert len(runs) == 12 and all(run.metrics["loss"] >= 0 for run in runs)
    assert max(run.attempts[0].stacked for run in runs) > 1
    assert "The front" in (project.folder.report / "index.html").read_text()


@pytest.mark.slow
def test_a_hydra_app_that_returns_two_objectives(project):
    project.code("""
        import hydra
        @hydra.main(version_base=None, config_path=".", config_name="two")
        def main(cfg):
            return cfg.x + cfg.y, cfg.y - cfg.x
        if __name__ == "__main__":
            main()
    """)
    config = """
        defaults: [{override hydra/sweeper: optuna}, {override hydra/sweeper/sampler: nsgaii}]
        hydra:
          sweeper:
            sampler: {seed: 123}
            direction: [minimize, minimize]
            n_trials: 6
            params: {x: 'range(0, 1, step=0.5)', y: 'range(0, 1)'}
        x: 1
        y: 1
    """
    project.code(config, "two.yaml")
    quiet = ("sweeper.name=s", "sweeper.dashboard=false", "sweeper.wandb.mode=disabled")
    project.sweeper("run", *quiet, "--", "python", "job.py", "--multirun")
    front = sweeper.load(project.folder.path).pareto()
    assert list(zip(front.result_0, front.result_1, strict=True)) == [(0, 0), (0.5, -0.5), (1, -1)]
