"""`--address`: real Ray nodes, each with a folder of its own."""

import json
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from sweeper import programs
from sweeper.engine.ray import cluster
from sweeper.store.checkpoints import committed
from sweeper.store.folder import Folder
from tests.folders import Writer
from tests.project import wait_for

# Ray's own test cluster, in a process of its own: `ray start` cannot join a cluster and stay on loopback.
CLUSTER = """
import json, os, sys
from ray.cluster_utils import Cluster
small = {"object_store_memory": 80_000_000}
head = {"num_cpus": 0, "include_dashboard": False}
cluster = Cluster(initialize_head=True, head_node_args=head | small)
print("up", cluster.address, flush=True)
for line in sys.stdin:
    os.environ.update(json.loads(line))
    cluster.add_node(num_cpus=1, wait=False, **small)
    print("up", flush=True)
"""


class Nodes:
    def __init__(self, project, private):
        self.project = project
        env = project.env | cluster.ray_environment(private) | {"PYTHONPATH": "", "RAY_TMPDIR": str(private)}
        env |= {"RAY_health_check_period_ms": "500", "RAY_health_check_timeout_ms": "3000"}
        env |= {"RAY_health_check_failure_threshold": "3", "RAY_health_check_initial_delay_ms": "1000"}
        project.env |= {name: env[name] for name in ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN_PATH")}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen([sys.executable, "-c", CLUSTER], env=env, cwd=private, **pipes)
        self.address = self._up().split()[1]

    def _up(self):
        return next(line for line in self.process.stdout if line.startswith("up"))

    def start(self, name):
        home = self.project.path.parent / name
        home.mkdir()
        print(json.dumps({"SWEEPER_REAL_HOME": str(home), "NODE": name}), file=self.process.stdin, flush=True)
        self._up()

    def signal(self, name, number):
        for process in self.project.processes():
            try:
                if process.environ().get("NODE") == name:
                    process.send_signal(number)
            except psutil.Error:
                pass


def saved_at_home(results):
    """A checkpoint's file arrives before the line that makes it count."""
    attempts = [results.attempt_dir(one) for one in results.history.all_attempts()]
    return attempts and all(committed([one]) for one in attempts)


@pytest.mark.slow
def test_a_lost_machines_run_resumes_on_one_that_joins_and_cannot_be_overwritten(project):
    project.code("NAME = 'shipped'", "helper.py")
    project.code("""
        import os, time, helper, sweeper
        def prepare(configs):
            open(os.path.expanduser("~/prepared"), "a").write("once ")
        def main(cfg):
            node = os.environ["NODE"]
            print("on", node, helper.NAME, cfg.key)
            open(sweeper.run_dir() / "visits", "a").write(node + " ")
            saved = sweeper.run_dir().parent / "wandb" / "files"  # wandb.run.dir
            saved.mkdir(parents=True, exist_ok=True)
            open(saved / "visits", "a").write(node + " ")
            open(f"stray-{node}.txt", "w").write(node)
            for step in sweeper.steps(3000, state={}):
                sweeper.log(node=node)
                time.sleep(0.1 if node == "first" else 0)
            return {"cwd": os.getcwd()}
    """)
    project.config(
        {"x": 0, "key": "${oc.env:MY_TOKEN}"},
        grid={"x": [1, 2]},
        prepare="job:prepare",
        checkpoint_every="0.5s",
        retries=0,
    )
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as private:
        nodes = Nodes(project, Path(private))
        nodes.start("first")
        project.env["MY_TOKEN"] = "hunter2222"
        command = project.start("run", "s.yaml", "--address", nodes.address)
        project.wait_until(saved_at_home)
        nodes.signal("first", signal.SIGSTOP)
        project.wait_until(lambda results: results.history.session.spans[0].left)
        nodes.start("second")
        project.wait_until(lambda results: any(run.state == "done" for run in results.runs))
        nodes.signal("first", signal.SIGCONT)
        output = command.communicate()[0]
        assert command.returncode == 0, output
        wait_for(lambda: not project.processes("fork-server"))
        project.end()

    results = project.results()
    moved = next(run for run in results.runs if len(run.attempts) == 2)
    where = [row["node"] for row in results.curve(moved).values()]
    resumed_at = where.index("second")
    assert resumed_at > 0 and where == ["first"] * resumed_at + ["second"] * (3000 - resumed_at)
    assert (project.folder.run_dir(moved.id) / "visits").read_text() == "first second "
    assert (results.attempt_dir(moved.attempts[0]).script_files / "visits").read_text() == "first second "
    assert moved.metrics["cwd"].startswith(str(project.path.parent / "second"))
    assert "on first shipped <secret:MY_TOKEN>" in project.sweeper("logs", "s", moved.id)
    assert [(project.path.parent / name / "prepared").read_text() for name in ("first", "second")] == [
        "once "
    ] * 2
    assert "stray-second.txt" in output and next(project.folder.path.glob("strays/*/stray-second.txt"))


@pytest.mark.slow
def test_a_leases_other_machines_use_the_project_that_was_set_up_there(project, tmp_path):
    project.code("data.txt", ".gitignore")
    project.code("made by setup", "data.txt")
    project.code("""
        import os
        def main(cfg):
            open("stray.txt", "w").write("kept")
            return {"cwd": os.getcwd(), "data": open("data.txt").read()}
    """)
    project.folder = Folder(tmp_path / "sweep")
    quiet = {"entry": "job:main", "retries": 0, "wandb": {"mode": "disabled"}}
    Writer(project.folder.path, [{"x": 1}], **quiet).finish(outcome="stopped")
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as private:
        nodes = Nodes(project, Path(private))
        nodes.start("worker")
        flags = f"--root={project.path}", "--lease=one", f"--address={nodes.address}"
        command = programs.command("controller", project.folder.path, *flags)
        subprocess.run(command, env=project.env, start_new_session=True)
        project.end()
    assert project.results().runs[0].metrics == {"cwd": str(project.path), "data": "made by setup"}
    assert [path.name for path in project.folder.path.glob("strays/*/*")] == ["stray.txt"]
    assert (project.path / "data.txt").exists(), "tidying the machine must leave its project alone"
    assert not list((tmp_path / "worker").glob(".cache/sweeper/machines/*"))


def test_an_address_where_nothing_answers_is_an_error_at_once(project):
    project.code("def main(cfg): pass")
    project.config()
    assert "Nothing answers at --address" in project.run(
        "--address", f"127.0.0.1:{cluster.free_port()}", status=2
    )
