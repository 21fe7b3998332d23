"""The real command and controller, on a stand-in GPU. The runs sleep, so load changes little."""

import pytest

from sweeper.store.journal import History
from tests.standins import nvml, wandb_server

pytestmark = pytest.mark.slow


def test_a_bench_cuts_a_long_run_short_and_leaves_a_sweep_that_has_not_begun(project, tmp_path):
    project.env |= nvml.build(tmp_path / "nvml", [nvml.A100])
    project.code("""
        import os, time, sweeper
        from tests.standins.nvml import claim
        def main(cfg):
            claim(3)
            for step in sweeper.steps(72_000, state={"sum": 0}):
                time.sleep(0.05 if step else 2.5)
                if os.path.exists("hurry"):
                    return
    """)
    project.config({"x": 1}, usd_per_hour=2.0)
    [row] = project.json("bench", "s.yaml", "--local")["rows"]
    assert (row["resources"], row["status"]) == ("1×A100-SXM4-40GB here", "finished")
    assert row["steps"] < 7_200 and row["sec_per_step"] >= 0.05 and row["peak_gpu_gib"] == 3
    assert 0 < row["est_hours"] * 3600 - 71_999 * row["sec_per_step"] < 600
    assert row["est_usd"] == 2 * row["est_hours"] and row["spent_usd"] > 0
    [bench] = project.folder.benches()
    assert History(bench).rounds[0]["checkpoint_bytes"] > 0
    assert not list(bench.path.rglob("*.ckpt")) and not bench.wandb.exists()

    status = project.json("status", "s")
    assert [(run["state"], run["attempts"]) for run in status["runs"]] == [("waiting", 0)]
    assert status["cost_usd"] == 0
    (project.path / "hurry").touch()
    assert "On this machine: estimated $" in project.run()
    assert "On this machine: estimated $" in (project.folder.report / "index.html").read_text()
    project.assert_nothing_is_left()


def test_a_bench_counts_what_a_stack_gains_and_each_member_is_a_run_in_wandb(project):
    project.code("""
        import os, time, sweeper
        def main(cfgs):
            for step in sweeper.steps(3 if os.path.exists("hurry") else 72_000):
                time.sleep(0.05)
                sweeper.log(y=[cfg.x * step for cfg in cfgs])
    """)
    settings = {"grid": {"x": "range(8)"}, "stack": ["x"], "resources": {"gpus": 0, "per_gpu": 1}}
    project.config({"x": 0}, wandb={"project": "p"}, **settings)
    [row] = project.json("bench", "s.yaml", "--local")["rows"]
    [bench] = project.folder.benches()
    assert {one["copies"] for one in History(bench).rounds if one["stacked"]} == {8}
    assert 1 <= row["est_hours"] < 4  # one after another, they take 8

    (project.path / "hurry").touch()
    with wandb_server.WandbServer() as server:
        project.env |= {"WANDB_BASE_URL": server.url, "WANDB_API_KEY": wandb_server.KEY}
        project.run()
    members = {one.config["x"]: one.summary["y"] for one in server.runs.values() if "x" in one.config}
    assert members == {x: 2 * x for x in range(8)}
    assert all(run.attempts[0].stacked == 8 for run in project.results().runs)


def test_fit_finds_the_largest_value_with_headroom_and_changes_nothing(project, tmp_path):
    project.env |= nvml.build(tmp_path / "nvml", [nvml.A100])
    project.code("""
        import time, sweeper
        from tests.standins.nvml import claim
        def main(cfg):
            for step in sweeper.steps(10_000):
                if step == 0:
                    claim(cfg.gib)
                time.sleep(0.3)
    """)
    values = {"batch_size": 3, "width": 1, "gib": "${mul:${width},${batch_size}}"}
    project.config(values, grid={"width": [1, 9.5]}, tflop="${width}")
    before = (project.path / "s.yaml").read_bytes()
    output = project.sweeper("bench", "s.yaml", "--fit", "batch_size")
    assert "batch_size=3 takes 28.5 of 40.0 GiB; 4 takes 38.0, over 90% of the GPU." in output
    [bench] = project.folder.benches()
    assert [one["run_id"] for one in History(bench).rounds] == ["fit-3", "fit-6", "fit-4"]
    assert (project.path / "s.yaml").read_bytes() == before
    assert [run.run.config["batch_size"] for run in project.results().runs] == [3, 3]
