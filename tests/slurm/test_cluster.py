"""The real `sweeper` command on a real Slurm. The sweeps that wait for a time limit run beside the other tests."""

import json
import re
import shutil
import signal
import subprocess
import sys

import pytest

from sweeper.app.plan import make_plan
from sweeper.app.request import Request
from sweeper.model import Reason
from sweeper.store import grids
from tests import manual
from tests.folders import Writer
from tests.project import Project, wait_for
from tests.standins import nvml
from tests.standins.inbox import Inbox
from tests.standins.slurm import LOGIN
from tests.standins.wandb_server import WandbServer

pytestmark = pytest.mark.slurm

STEPS, MOST_OF_A_NODE = 1500, 9
# It is slow enough never to finish until the test makes the file `go`, or with `go_on_resume` until it is resumed.
COUNTER = f"""
    import os, time, sweeper
    def main(cfg):
        state, first = {{"total": 0}}, None
        for step in sweeper.steps({STEPS}, state=state):
            first = step if first is None else first
            if not (os.path.exists("go") or (first and cfg.get("go_on_resume"))):
                time.sleep(0.3)
            state["total"] += cfg.x * step
            sweeper.log(total=state["total"])
"""
QUICK = """
    import sweeper
    def main(cfg):
        for step in range(3):
            sweeper.log(loss=cfg.x + step)
"""


def on(cluster, path, code, runs=1, values=None, settings=None, **slurm):
    """Return a project whose jobs each have one core and no GPU, and so take one run at a time."""
    project = Project(path, **cluster.env)
    project.code(code)
    usual = {"resources": {"gpus": 0}, "checkpoint_every": "1s", "stop_grace": "5s", "retries": 0}
    usual |= {"grid": {"x": list(range(1, runs + 1))}, "slurm": {"cpus": 1, **slurm}}
    project.config({"x": 0, **(values or {})}, **usual | (settings or {}))
    return project


def jobs(project):
    return project.json("status", "s")["jobs"]


def ours(cluster, *filters):
    return cluster.queue("--partition=gpu,scavenge,grace,owner", *filters)


def until(condition):
    return wait_for(condition, 120, pause=0.3)


def saved_runs(project):
    """Return how many runs are running, with a checkpoint in their newest attempt."""
    results = project.results()
    newest = (results.attempt_dir(run.attempts[-1]) for run in results.runs if run.state == "running")
    return sum(any(attempt.checkpoints.glob("*.ckpt")) for attempt in newest)


def assert_every_step_counts_once(project):
    results = project.results()
    for run in results.runs:
        x = run.run.params["x"]
        assert run.state == "done"
        assert results.curve(run) == {step: {"total": x * step * (step + 1) // 2} for step in range(STEPS)}
        _, *later = (results.attempt_dir(one).metrics for one in run.attempts)
        assert all('"resume"' in log.read_text() for log in later if log.exists() and log.stat().st_size)


@pytest.fixture(scope="module", autouse=True)
def short(cluster, tmp_path_factory):
    """Submit two sweeps to the partition whose limit is a minute: one saves its progress, and one cannot."""
    path = tmp_path_factory.mktemp("short")
    with Inbox(LOGIN) as inbox:
        saves = on(cluster, path / "saves", COUNTER, values={"go_on_resume": True}, partition="short")
        sleeps = "import time\ndef main(cfg): time.sleep(999)"
        cannot = on(cluster, path / "cannot", sleeps, settings={"notify": inbox.url}, partition="short")
        for project in (saves, cannot):
            project.run("--detach")
        until(lambda: saved_runs(saves))  # before other tests take the cores from it
        yield saves, cannot, inbox


@pytest.fixture(autouse=True)
def empty_queue(cluster):
    yield
    if left := ours(cluster):
        cluster.run("scancel", "--quiet", *left)
        until(lambda: not ours(cluster))


def test_jobs_that_start_late_run_the_frozen_code_packed_within_their_allocations(cluster, tmp_path):
    code = """
        import glob, os, socket, subprocess, time
        def main(cfg):
            subprocess.Popen(["setsid", "sleep", "999"])
            open(f"began{cfg.x}", "w").close()
            while len(glob.glob("began*")) < 6:
                time.sleep(0.1)
            slurm = " ".join(name for name in os.environ if name.startswith("SLURM"))
            where = f"{socket.gethostname()}:{os.environ['CUDA_VISIBLE_DEVICES']}"
            return {"where": where, "slurm": slurm, "set_up": os.environ["SET_UP"], "version": 1}
    """
    settings = {"resources": {"gpus": 1, "per_gpu": 2}, "dashboard": True}
    slurm = {"jobs": 9, "memory_gib": 3, "setup": "export SET_UP=yes", "options": {"hold": True}}
    project = on(cluster, tmp_path / "it's 100%j $HOME", code, 6, settings=settings, **slurm)
    project.env |= nvml.build(tmp_path / "nvml") | {"SQUEUE_PARTITION": "owner", "SBATCH_JOB_NAME": "mine"}
    other = cluster.occupy("--nodelist=n1", "--gres=gpu:1")
    until(lambda: ours(cluster)[other] == "RUNNING")

    assert "Submitted 3 jobs, each with 1 GPU and 1 core" in project.run("--detach")
    status = project.sweeper("status", "s")
    assert "s is queued" in status and re.search(r"3 jobs \(.*\) are pending for JobHeld\w+: ", status)
    project.code(code.replace('"version": 1', '"version": 2'))
    held = [job["id"] for job in jobs(project)]
    cluster.run("scontrol", "release", ",".join(held))
    assert "6 done" in project.run()

    results = project.results()
    assert sorted(run.metrics["where"] for run in results.runs) == ["n1:1"] * 2 + ["n2:0"] * 2 + ["n2:1"] * 2
    seen = {tuple(run.metrics[name] for name in ("slurm", "set_up", "version")) for run in results.runs}
    assert seen == {("SLURM_CONF", "yes", 1)}
    spans = [span for session in results.history.sessions.values() for span in session.spans]
    assert [(span.cores, span.memory_bytes) for span in spans] == [(1, 3 << 30)] * 3
    assert (project.folder.report / "index.html").exists()
    assert ours(cluster) == {other: "RUNNING"}
    assert [job["JobState"] for job in cluster.completed() if job["JobId"] in held] == ["COMPLETED"] * 3
    assert [
        one for node in ("n1", "n2") for one in cluster.processes(node) if "999" in one or "ray" in one
    ] == []


def test_preempted_jobs_come_back_whether_slurm_requeues_them_cancels_them_or_forbids_a_requeue(
    cluster, tmp_path
):
    common = {"values": {"go_on_resume": True}, "options": {"nodelist": "n1"}}
    partitions = {"requeues": "gpu", "cancels": "scavenge", "forbids": "scavenge"}
    projects = [
        on(cluster, tmp_path / name, COUNTER, partition=one, **common) for name, one in partitions.items()
    ]
    ids = [re.search(r"Submitted 1 job.*: (\d+)", project.run("--detach"))[1] for project in projects]
    cluster.run("scontrol", "update", f"jobid={ids[2]}", "requeue=0")
    until(lambda: all(map(saved_runs, projects)))
    owner = cluster.occupy("--partition=owner", "--nodelist=n1", "--exclusive")
    until(lambda: ours(cluster)[owner] == "RUNNING")
    found = [(job["id"] in ids, job["state"], job["restarts"]) for one in projects for job in jobs(one)]
    assert found == [(True, "pending", 1), (True, "pending", 1), (False, "pending", 0)]
    cluster.run("scancel", owner)
    until(lambda: not ours(cluster))
    for project in projects:
        assert_every_step_counts_once(project)
        assert len(project.results().runs[0].attempts) == 2


def test_a_preempted_job_saves_in_its_grace_time_and_its_config_reads_the_nodes_variables(cluster, tmp_path):
    code = COUNTER.replace("state, first =", 'open(f"job{cfg.job}", "w"); state, first =')
    common = {"values": {"job": "${oc.env:SLURM_JOB_ID}"}, "settings": {"checkpoint_every": "1h"}}
    project = on(cluster, tmp_path, code, partition="grace", options={"nodelist": "n1"}, **common)
    job_id = re.search(r"Submitted 1 job.*: (\d+)", project.run("--detach"))[1]
    until((tmp_path / f"job{job_id}").exists)
    project.wait_until(lambda results: results.curve(results.runs[0]))
    owner = cluster.occupy("--partition=owner", "--nodelist=n1", "--exclusive")
    until(lambda: ours(cluster)[owner] == "RUNNING")
    assert [(job["state"], job["restarts"]) for job in jobs(project)] == [("pending", 1)]
    results = project.results()
    assert any(results.attempt_dir(results.runs[0].attempts[0]).checkpoints.glob("*.ckpt"))


def test_the_runs_of_a_cancelled_job_and_of_a_dead_node_are_taken_over(cluster, tmp_path):
    project = on(cluster, tmp_path, COUNTER, 2, memory_gib=MOST_OF_A_NODE)
    watching = project.start("run", "s.yaml")
    until(lambda: project.folder.slurm.exists() and saved_runs(project) == 2)
    on_node = {job["node"]: job["id"] for job in jobs(project)}
    cluster.run("scancel", on_node["n1"])
    until(lambda: on_node["n1"] not in ours(cluster))
    assert f"Job {on_node['n1']} was cancelled." in project.sweeper("status", "s")
    cluster.power_off("n2")
    try:
        # Slurm does the same by itself, after five minutes.
        cluster.run("scontrol", "update", "nodename=n2", "state=down", "reason=dead")
        (project.path / "go").touch()
        output = watching.communicate()[0]
    finally:
        cluster.power_on("n2")
        until(lambda: cluster.run("sinfo", "-hn", "n2", "-p", "gpu", "-o", "%T") == "idle")
    assert watching.returncode == 0, output
    assert_every_step_counts_once(project)
    sessions = project.results().history.sessions.values()
    assert sorted((one.job.rpartition(":")[2], one.job_restarts) for one in sessions) == sorted(
        [(on_node["n1"], 0), (on_node["n2"], 0), (on_node["n2"], 1)]
    )


def test_stop_saves_and_empties_the_queue_of_its_own_jobs_and_the_sweep_ends_elsewhere(cluster, tmp_path):
    settings = {"checkpoint_every": "1h"}
    project = on(
        cluster,
        tmp_path / "s",
        COUNTER,
        2,
        settings=settings,
        memory_gib=MOST_OF_A_NODE,
        options={"nodelist": "n1"},
    )
    other = cluster.occupy("--nodelist=n2")
    watching = project.start("run", "s.yaml")
    until(lambda: project.folder.slurm.exists() and any(run.step for run in project.results().runs))
    watching.send_signal(signal.SIGINT)
    assert "The jobs go on" in watching.communicate()[0] and watching.returncode == 130
    assert "is pending for Resources: it waits for" in project.sweeper("status", "s")
    again = project.run("x=1,2,3", "--detach")
    assert "1 run added" in again and "Submitted 1 job" in again
    assert "already on Slurm" in project.run("x=1,2,3", "--local", "--detach")

    copy = Project(tmp_path / "copy", **cluster.env)
    shutil.copytree(project.folder.slurm, copy.folder.slurm)
    for name in ("grids", "starts"):
        shutil.copytree(project.folder.path / name, copy.folder.path / name)
    shutil.copy(project.folder.path / "sweep.json", copy.folder.path)
    copy.sweeper("stop", "s")
    assert len(ours(cluster)) == 4

    assert "Stopped s" in project.sweeper("stop", "s")
    assert ours(cluster) == {other: "RUNNING"}
    (attempt,) = project.results().history.all_attempts()
    assert attempt.reason is Reason.STOPPED and attempt.kept_s
    (project.path / "go").touch()
    project.run("--local")
    assert_every_step_counts_once(project)


def test_a_pending_job_is_said_to_keep_its_code_and_is_found_after_the_folder_has_moved(cluster, tmp_path):
    project = on(cluster, tmp_path, QUICK, options={"hold": True})
    project.run("--detach")
    project.code(QUICK.replace("+ step", "- step"))
    assert "Its code is frozen as it was when this sweep was started" in project.run("--detach")
    project.folder.path.rename(project.folder.path.with_name("moved"))
    assert len(ours(cluster)) == 1
    project.sweeper("stop", "moved")
    assert not ours(cluster)


def test_the_last_job_cancels_the_pending_ones_and_sends_to_wandb_with_nobody_watching(cluster, tmp_path):
    settings = {"wandb": {"mode": "online"}}
    project = on(
        cluster, tmp_path, QUICK, 2, settings=settings, memory_gib=MOST_OF_A_NODE, options={"nodelist": "n1"}
    )
    with WandbServer(LOGIN) as server:
        project.env |= server.environment
        first, second = re.search(r"Submitted 2 jobs.*: (\d+), (\d+)", project.run("--detach")).groups()
        until(lambda: not ours(cluster))
    assert [row["loss"] for row in server.named("x=2").history] == [2, 3, 4]
    states = {job["JobId"]: job["JobState"] for job in cluster.completed()}
    assert (states[first], states[second]) == ("COMPLETED", "CANCELLED")


def test_the_watching_command_sends_to_wandb_when_the_nodes_cannot(cluster, tmp_path):
    code = (
        QUICK.replace("import sweeper", "import os, sweeper")
        + '        return {"job": int(os.environ["JOB"])}'
    )
    settings = {"wandb": {"mode": "online"}, "env": {"JOB": "${oc.env:SLURM_JOB_ID}"}}
    project = on(cluster, tmp_path, code, settings=settings)
    script = "import sweeper; print('Job', *sweeper.run('s.yaml', slurm=True).runs().job)"
    with WandbServer() as server:
        project.env |= server.environment
        said = subprocess.check_output(
            [sys.executable, "-c", script], cwd=tmp_path, env=project.env, text=True
        )
        assert "so this command sends the curves" in said
        assert said.split()[-1] == re.search(r"Submitted 1 job.*: (\d+)", said)[1]
        assert [row["loss"] for row in server.named("x=1").history] == [1, 2, 3]
        assert "sweeper sync s" in project.sweeper("status", "s")
    files = (path for path in project.folder.path.rglob("*") if path.is_file())
    assert [path for path in files if server.environment["WANDB_API_KEY"].encode() in path.read_bytes()] == []


def test_slurms_refusals_and_a_failed_setup_are_explained(cluster, tmp_path):
    project = on(cluster, tmp_path, QUICK)
    for override, words, setting in [
        ("partition=gpus", "Invalid partition name specified", "partition"),
        ("memory_gib=999", "Memory specification can not be satisfied", "memory_gib"),
        ("options.mail-type=soon", "Invalid --mail-type specification", "options.mail-type"),
    ]:
        output = project.run(f"sweeper.slurm.{override}", status=2)
        assert words in output and f"Change sweeper.slurm.{setting}." in output
    assert not ours(cluster)

    project.run("sweeper.slurm.time=2d", "--detach")
    until(lambda: cluster.run("squeue", "-hp", "gpu", "-o", "%r") == "PartitionTimeLimit")
    assert "cannot start as it is. Stop the sweep, and change sweeper.slurm.time" in project.sweeper(
        "status", "s"
    )
    assert "Stopped s" in project.sweeper("stop", "s")

    output = project.run("sweeper.slurm.setup='modul load cuda'", status=3)
    assert "ended unexpectedly" in output and "modul: command not found" in output


def test_jobs_that_are_to_retry_failed_runs_stay_in_the_queue(cluster, tmp_path):
    project = on(cluster, tmp_path, QUICK, options={"hold": True})
    sweep = make_plan(
        Request(str(tmp_path / "s.yaml"), [f"sweeper.root='{tmp_path}'"], dir=project.folder.path)
    ).sweep
    writer = Writer(project.folder.path, [])
    grids.save(project.folder, sweep)
    writer.attempt(sweep.runs[0], [], reason=Reason.CRASHED)
    writer.finish()
    assert "Nothing is left" in project.run(status=1)
    assert project.json("run", "s.yaml", "--retry-failed", "--detach")["state"] == "running"
    assert list(ours(cluster).values()) == ["PENDING"]


def test_the_manuals_commands(cluster, tmp_path):
    project = Project(tmp_path, **cluster.env, **nvml.build(tmp_path / "nvml"), WANDB_MODE="disabled")
    manual.write(project, manual.files("start.md") | {"demo.yaml": manual.demo_with("where/slurm.md")})
    project.code("lr: 1", "config.yaml")
    app = """
        import hydra
        @hydra.main(version_base=None, config_path=".", config_name="config")
        def main(cfg): print(f"loss={cfg.lr}")
        if __name__ == "__main__": main()
    """
    project.code(app, "train.py")
    plan, _, _, watch, hydra = (project.sweeper(*words) for words in manual.commands("where/slurm.md"))
    assert "#SBATCH --time=4:00:00" in plan and "reserve 8 GPU-hours" in plan
    assert "9 done" in watch
    assert "2 done" in hydra
    job_id = re.search(r"Submitted 1 job.*: (\d+)", hydra)[1]
    assert [job["TimeLimit"] for job in cluster.completed() if job["JobId"] == job_id] == ["60"]


def test_runs_save_before_a_time_limit_and_the_job_is_requeued_only_while_it_gets_somewhere(cluster, short):
    saves, cannot, inbox = short
    until(lambda: not cluster.queue("--partition=short"))
    assert_every_step_counts_once(saves)
    results = saves.results()
    first, second = results.runs[0].attempts
    assert first.reason is Reason.STOPPED
    lines = map(json.loads, results.attempt_dir(second).metrics.read_text().splitlines())
    assert next(line["from_step"] for line in lines if "resume" in line) == first.step + 1  # no step was lost
    assert [one.job_restarts for one in results.history.sessions.values()] == [0, 1]

    assert len(cannot.results().history.sessions) == 1
    assert "Raise sweeper.slurm.time" in cannot.sweeper("status", "s")
    ((_, body),) = inbox.messages
    assert "Raise sweeper.slurm.time" in body
    assert "TIMEOUT" not in [job["JobState"] for job in cluster.completed()]
    assert cluster.processes("n3") == []
