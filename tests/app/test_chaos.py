"""Kills the command, the controller, actors, warm servers and runs at random moments.

CHAOS_ROUNDS sets how many rounds there are; a round's number is its seed.
"""

import os
import random
import time
from contextlib import suppress

import psutil
import pytest

from sweeper.store import checkpoints
from sweeper.store.series import curves
from tests.standins import nvml

STEPS = 40
VICTIMS = ["command", "controller", "actor", "server", "run", "interrupt"]


def expected(seed):
    generator, walk = random.Random(seed), 0.0
    return [{"walk": (walk := walk + generator.random())} for _ in range(STEPS)]


def strike(project, command, victim, chance):
    """True if the blow ends the command."""
    forks = project.processes("fork-server")
    depth = {one: sum(parent in forks for parent in one.parents()) for one in forks}
    targets = {
        "command": [psutil.Process(command.pid)],
        "interrupt": [psutil.Process(command.pid)],
        "controller": project.processes("sweeper.programs controller"),
        "actor": project.actors(),
        "server": [one for one in forks if depth[one] == 1],
        "run": project.processes("sweeper s ["),
    }[victim]
    if not targets:
        return False
    chance.choice(targets).send_signal(2 if victim == "interrupt" else 9)
    return victim in ("command", "controller", "interrupt")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("CHAOS_ROUNDS", 2))))
def test_chaos(project, tmp_path, seed):
    project.env |= nvml.build(tmp_path / "nvml")
    project.code(f"""
        import fcntl, random, subprocess, time, sweeper
        def main(cfg):
            alone = open(sweeper.run_dir() / "lock", "w")
            try:
                fcntl.flock(alone, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                open("ran-twice-at-once", "w").close()
            subprocess.Popen(["sleep", "600"], start_new_session=True)
            random.seed(cfg.seed)
            state = {{"walk": 0.0}}
            for step in sweeper.steps({STEPS}, state=state):
                state["walk"] += random.random()
                sweeper.log(walk=state["walk"])
                time.sleep(0.04)
    """)
    settings = {"checkpoint_every": "0.15s", "retries": 4, "resources": {"per_gpu": 2}, "usd_per_hour": 3600}
    project.config({"seed": 0}, grid={"seed": "range(8)"}, **settings)
    chance, done, command = random.Random(seed), {}, None
    # Any two rounds in a row try every victim.
    for victim in chance.sample([VICTIMS[(3 * seed + n) % len(VICTIMS)] for n in range(3)], 3):
        if command is None:
            started, command = time.time(), project.start("run", "s.yaml")
            if chance.random() < 0.8:  # else the blow falls during start-up
                project.wait_until(
                    lambda r, t=started: r.state == "finished" or (r.live.get("attempts") and r.live["t"] > t)
                )
        time.sleep(chance.uniform(0, 1.5))
        with suppress(psutil.Error):
            if strike(project, command, victim, chance):
                command.communicate(timeout=90)
                command = None
                project.assert_nothing_is_left()
        if any(project.folder.grids.glob("*.json")):
            runs = project.results().runs
            assert "failed" not in [run.state for run in runs]
            done = {run.id: len(run.attempts) for run in runs if run.state == "done"} | done
    if command:
        output = command.communicate(timeout=180)[0]
        assert command.returncode == 0, output
    else:
        project.run()
    project.assert_nothing_is_left()

    results = project.results()
    assert not (project.path / "ran-twice-at-once").exists()
    for run in results.runs:
        assert run.state == "done"
        assert list(results.curve(run).values()) == expected(run.run.params["seed"])
        assert len(run.attempts) == done.get(run.id, len(run.attempts)), "a finished run was run again"
        assert len(checkpoints.committed([results.attempt_dir(one) for one in run.attempts])) <= 2
        saved = 0
        for attempt in run.attempts:
            progress = curves.progress(results.attempt_dir(attempt))
            assert progress.total_steps is None or progress.first_step == saved, (
                "more than a checkpoint was lost"
            )
            saved = progress.saved_step or saved
    cost, sessions = results.cost, results.history.sessions.values()
    seconds = sum(session.last_seen - session.started for session in sessions)
    assert cost.usd == pytest.approx(seconds) and seconds > STEPS * 0.04, "the rate is a dollar a second"
    assert sum(cost.lines.values()) == cost.bill and min(cost.lines.values()) >= 0
    assert sum(cost.by_run.values()) == cost.lines["runs"]
    assert all(cost.run_usd(run.id) > 0 for run in results.runs)
