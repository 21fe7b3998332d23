"""A controller that can get nowhere must end, or a rented machine would bill until its budget does."""

import subprocess
import sys

from sweeper.engine import restart
from tests.folders import Writer
from tests.project import wait_for
from tests.standins import nvml


def control(project, *flags, **settings):
    project.code("def main(cfg): pass")
    quiet = {"entry": "job:main", "dashboard": False, "wandb": {"mode": "disabled"}}
    Writer(project.folder.path, [{"x": 1}], **quiet | settings).finish(outcome="stopped")
    command = [sys.executable, "-m", "sweeper.app.session", project.folder.path, f"--root={project.path}"]
    status = subprocess.run(
        [*command, *flags], env=project.env, start_new_session=True, timeout=45
    ).returncode
    results = project.results()
    assert (status, results.history.session.outcome, results.runs[0].state) == (3, "stalled", "waiting")
    return results.history.session.message


def test_it_stops_when_no_run_can_start(project, tmp_path):
    project.env |= nvml.build(tmp_path / "nvml", [nvml.A100])
    hold = "from tests.standins.nvml import claim; import time; claim(39, 0); time.sleep(600)"
    subprocess.Popen([sys.executable, "-c", hold], env=project.env)
    wait_for((tmp_path / "nvml" / "claims").read_text)
    message = control(project, "--idle-limit=1")
    assert "No run could start for 1 s" in message and "other processes hold 39." in message


def test_it_stops_when_ray_keeps_dying(project):
    assert "Ray died 6 times" in control(project, f"--restarts={restart.MOST + 1}")
    project.assert_nothing_is_left()


def test_it_stops_when_prepare_hangs(project):
    project.code(
        "import time\ndef prepare(configs):\n    print('connecting')\n    time.sleep(600)", "data.py"
    )
    message = control(project, "--idle-limit=2", prepare="data:prepare")
    assert "sweeper.prepare (data:prepare) made no progress for 2 s" in message and "connecting" in message
    project.assert_nothing_is_left()


def test_it_stops_when_prepare_crawls(project):
    project.code(
        "import time\ndef prepare(configs):\n    while True: print('1%'); time.sleep(0.1)", "data.py"
    )
    message = control(project, "--idle-limit=600", prepare="data:prepare", cloud={"setup_timeout": "15s"})
    assert "data:prepare" in message and "raise sweeper.cloud.setup_timeout" in message
