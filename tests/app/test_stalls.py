"""A controller that can get nowhere must end, or a rented machine would bill until its budget does."""

import subprocess

from sweeper import programs
from sweeper.engine.ray import restart
from tests.folders import Writer


def control(project, *flags, **settings):
    project.code("def main(cfg): pass")
    quiet = {"entry": "job:main", "dashboard": False, "wandb": {"mode": "disabled"}}
    Writer(project.folder.path, [{"x": 1}], **quiet | settings).finish(outcome="stopped")
    command = programs.command("controller", project.folder.path, f"--root={project.path}")
    status = subprocess.run(
        [*command, *flags], env=project.env, start_new_session=True, timeout=120
    ).returncode
    results = project.results()
    assert (status, results.history.session.outcome, results.runs[0].state) == (3, "stalled", "waiting")
    return results.history.session.message


def test_it_stops_when_ray_keeps_dying(project):
    assert "Ray died 6 times" in control(project, f"--restarts={restart.MOST + 1}")
    project.assert_nothing_is_left()


def test_it_stops_when_prepare_hangs(project):
    project.code(
        "import time\ndef prepare(configs):\n    print('connecting')\n    time.sleep(600)", "data.py"
    )
    message = control(project, "--idle-limit=3", prepare="data:prepare")
    assert "sweeper.prepare (data:prepare) made no progress for 3 s" in message and "connecting" in message
    project.assert_nothing_is_left()
