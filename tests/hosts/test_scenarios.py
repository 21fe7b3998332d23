"""Sweeps on hosts with the real sshd, uv and Ray. Only NVIDIA's driver is a stand-in."""

import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
import yaml

from sweeper.store import checkpoints
from sweeper.store.folder import Folder
from sweeper.store.results import Results
from tests import manual
from tests.standins.cloud.machine import Hardware
from tests.standins.cloud.world import GATEWAY, wait_for
from tests.standins.inbox import Inbox
from tests.standins.lab.lab import processes, root_of

pytestmark = [pytest.mark.hosts, pytest.mark.timeout(900)]

TWO_GPUS = Hardware("NVIDIA GeForce RTX 3090", 2, 24576)
STEPS = 40
# A run with lr above 0.02 saves at step 20, and goes on only once its host has /tmp/go.
TRAIN = f"""
    import os, socket, time, sweeper
    VERSION = 1
    def main(cfg):
        where = dict(host=socket.gethostname(), gpu=os.environ["CUDA_VISIBLE_DEVICES"])
        print("training with", cfg.lr, "as", os.getuid())
        open("stray.txt", "w").write("in the project")
        for step in sweeper.steps({STEPS}, state={{}}):
            sweeper.log(loss=cfg.lr / (step + 1), **where)
            if cfg.lr > 0.02 and not os.path.exists("/tmp/go"):
                time.sleep(0.6 if step == 19 else 0)
                while step == 20 and not os.path.exists("/tmp/go"):
                    time.sleep(0.1)
        return dict(where, version=VERSION)
"""


def project(lab, lrs=(0.01, 0.1, 0.3), values=None, **settings):
    quiet = {"dashboard": False, "wandb": {"mode": "disabled"}, "resources": {"per_gpu": 1}}
    quick = {"checkpoint_every": "0.5s", "stop_grace": "1s", "retries": 0}
    section = {"entry": "train:main", "grid": {"lr": list(lrs)}} | quiet | quick | settings
    lab.write("train.py", TRAIN)
    lab.write("sweep.yaml", yaml.safe_dump({"lr": 0.1, **(values or {}), "sweeper": section}))


def let_finish(lab):
    for host in lab.hosts.values():
        (host.disk / "tmp/go").touch()


def saved_on(folder):
    """Return the host names of the running attempts that have a checkpoint in this copy of the sweep folder."""
    if not folder or not any(folder.journals.glob("*.jsonl")):
        return set()
    results = Results(folder)
    names = {span.machine: span.host for one in results.history.sessions.values() for span in one.spans}
    return {
        names[attempts[-1].machine]
        for attempts in results.history.attempts.values()
        if attempts[-1].ended is None and checkpoints.committed(list(map(results.attempt_dir, attempts)))
    }


def assert_exact(lab):
    """Every run is done, with each step once in its curve."""
    results = lab.results()
    assert results.state == "finished" and results.cost.usd == 0
    for run in (run for run in results.runs if run.state != "pruned"):
        losses = [row["loss"] for row in results.curve(run).values()]
        assert losses == [run.run.params["lr"] / (step + 1) for step in range(STEPS)]


def assert_no_process(*machines):
    for machine in machines:
        assert machine.is_up()
        assert [one.cmdline() for one in processes(machine)] == []


def named(machine, word):
    for process in processes(machine):
        with suppress(psutil.Error):
            if any(part.rpartition("/")[2] == word for part in process.cmdline()[:6]):
                return process
    return None


@pytest.mark.ci
def test_the_manual(lab):
    commands = iter(manual.commands("where/ssh.md"))
    lab1, lab2 = lab.add("lab1", TWO_GPUS), lab.add("lab2", TWO_GPUS, has_uv=False, ssh="ProxyJump lab1")
    (root_of(lab2) / "scratch").mkdir()
    (root_of(lab2) / "scratch").chmod(0o1777)
    (root_of(lab1) / "usr/local/standin/claims").write_text(f"1 1 {23 << 30}\n")  # someone else's process
    lab1.write("thesis.tex", "private")
    config = yaml.safe_load(manual.demo_with("where/ssh.md"))
    config["sweeper"] |= {"resources": {"per_gpu": 1, "gpu_memory_gib": 4}, "checkpoint_every": "0.5s"}
    config["sweeper"] |= {"dashboard": False, "stop_grace": "1s", "grid": {"lr": [0.1, 0.3, 0.01, 0.03]}}
    config["sweeper"]["wandb"] = {"mode": "offline"}
    lab.write("demo.py", TRAIN)
    lab.write("demo.yaml", yaml.safe_dump(config))
    lab.folder = Folder(lab.folder.path.with_name("demo"))

    def do():
        return lab.sweeper(*next(commands)).text

    assert "it reaches lab1" in do()
    assert "lab1: 2×RTX 3090 (GPU 0, 1)" in (plan := do()) and "in use already: 23.0 GiB of GPU 1" in plan
    assert not lab1.file(".sweeper").exists(), "doctor and plan write nothing"
    assert "this computer may sleep" in do()
    wait_for(lambda: saved_on(lab.folder_on("lab1")) == {lab1.name, lab2.name}, "both hosts to train")
    assert "lab1 runs the controller. lab2 takes runs." in do()
    assert "training with 0.1 as 1500" in do()
    assert "Pruned 1 run" in do()
    assert "It is still on lab1, lab2" in do() and lab2.name in saved_on(lab.folder)
    assert "No process of this sweep is left on" in do()
    assert_no_process(lab1, lab2, lab.laptop.machine)

    let_finish(lab)
    again = lab.start(*next(commands))
    again.until(lambda: "may sleep" in again.text, "the second start")
    assert "lab1 reuses its environment" in again.text
    lab.laptop.switch_off()
    wait_for(lambda: not processes(lab1) and not processes(lab2), "the hosts to finish by themselves")
    lab.laptop.switch_on()
    assert "Pulled demo: 3 done, 1 pruned" in lab.sweeper("pull", "demo").text
    assert next(commands, None) is None
    assert_exact(lab)

    results = lab.results()
    used = {(row["host"], row["gpu"]) for run in results.runs for row in results.curve(run).values()}
    assert used == {(lab1.name, "0"), (lab2.name, "1")}
    assert {path.name for path in lab.folder.path.glob("strays/**/*.*")} == {"stray.txt"}
    assert any(lab.folder.wandb.rglob("*.wandb")) and lab.folder_on("lab1") is None
    assert {path.name for path in lab1.file("").iterdir()} == {".bashrc", ".ssh", ".sweeper", "thesis.tex"}
    assert {path.name for path in lab2.file("").iterdir()} == {".bashrc", ".ssh"}
    for host in (lab1, lab2):
        assert {path.name for path in (host.disk / "tmp").iterdir()} == {"booted", "go"}
        assert not any((root_of(host) / "dev/shm").iterdir())


@pytest.mark.ci
def test_a_host_that_restarts_is_taken_back_and_the_sweep_outlives_its_head(lab):
    lab1, lab2 = lab.add("lab1"), lab.add("lab2")
    stranger = lab.add("stranger", known=False)
    project(lab, env={"MINE": "lr ${lr} in ${oc.env:HOME}"})
    lab.write(
        "train.py", TRAIN.replace("version=VERSION", 'mine=os.environ["MINE"], home=os.environ["HOME"]')
    )
    first = lab.start("run", "sweep.yaml", "--hosts", "lab1,stranger,lab2")
    first.until(lambda: saved_on(lab.folder) == {lab1.name, lab2.name}, "both hosts to train")
    assert "stranger cannot be reached: Host key verification failed" in first.text
    assert not stranger.file(".sweeper").exists()
    lab2.power_off()
    lab.switch_on("lab2")
    first.until(lambda: len(lab.results().history.session.spans) == 3, "lab2 to be taken back")

    lab.laptop.switch_off()
    (lab1.disk / "tmp/go").touch()

    def done_in_copy():
        return [run.id for run in Results(lab.folder_on("lab2")).runs if run.state == "done"]

    wait_for(lambda: len(done_in_copy()) >= 2, "a run to finish while the laptop is off")
    finished = {
        run.id: len(run.attempts) for run in Results(lab.folder_on("lab2")).runs if run.state == "done"
    }
    lab1.power_off()
    lab.laptop.switch_on()
    let_finish(lab)
    script = (
        "import sweeper; print(*sweeper.run('sweep.yaml', hosts=['lab1', 'stranger', 'lab2']).runs().state)"
    )
    again = subprocess.run(
        lab.laptop.machine.command(sys.executable, "-c", script, cwd="project"),
        capture_output=True,
        text=True,
    )
    assert "lab1, which ran the controller, is lost" in again.stdout, again.stderr
    assert again.stdout.endswith("done done done\n")
    assert_exact(lab)
    for run in lab.results().runs:
        assert run.metrics["mine"] == f"lr {run.run.params['lr']} in {run.metrics['home']}"
    assert {run.id: len(run.attempts) for run in lab.results().runs}.items() >= finished.items()
    assert_no_process(lab2, lab.laptop.machine)


def test_a_ray_that_dies_is_started_again_on_either_host_and_a_late_host_is_taken_in(lab):
    lab1, lab2 = lab.add("lab1"), lab.add("lab2", on=False)
    project(lab, hosts=["lab1", "lab2"])
    command = lab.start("run", "sweep.yaml")
    command.until(lambda: "may sleep" in command.text, "the start")
    assert "lab2 cannot be reached" in command.text
    lab.switch_on("lab2")
    command.until(lambda: saved_on(lab.folder) == {lab1.name, lab2.name}, "both hosts to train")
    named(lab2, "raylet").terminate()
    command.until(lambda: len(lab.results().history.session.spans) == 3, "lab2 to be taken back")
    named(lab1, "gcs_server").kill()
    command.until(lambda: len(lab.results().history.sessions) == 2, "a new controller")
    command.until(lambda: len(lab.results().history.session.spans) == 2, "lab2 to join it")
    let_finish(lab)
    assert "Ray died on the controller's host" in command.ends().text
    assert_exact(lab)
    assert_no_process(lab1, lab2, lab.laptop.machine)


def test_one_host_is_steered_and_restarted_and_runs_edited_code_in_its_own_environment(lab):
    host = lab.add("lab")
    lab.laptop.machine.env["MY_TOKEN"] = "hunter2222"
    project(lab, (0.01, 0.1), {"key": "${oc.env:MY_TOKEN}"}, hosts=["lab"], dashboard=True, python=".venv")
    lab.laptop.machine.run("python -m venv --without-pip project/.venv").check_returncode()
    lab.write("train.py", TRAIN.replace('as", os.getuid()', 'in", os.sys.prefix, cfg.key'))
    lab.write("helper.py", "")
    assert "The hosts get MY_TOKEN" in lab.sweeper("run", "sweep.yaml", "--detach").text
    listening = host.run("ss -Hltn").stdout.splitlines()
    assert {line.split()[3] for line in listening if "127.0.0.1" not in line} == {"0.0.0.0:22", "[::]:22"}
    assert host.run("grep -rl hunter2222 ~").stdout == ""
    board = lab.start("dashboard", "sweep")
    board.until(lambda: "signs you in once" in board.text, "the tunnel")
    board.signal("INT")
    assert "1 run added" in lab.sweeper("run", "sweep.yaml", "lr=0.01,0.1,0.3", "--detach").text
    lab.sweeper("stop", "sweep", "lr=0.1")
    wait_for(lambda: "done" in [run["state"] for run in lab.json("status", "sweep")["runs"]], "a run")
    assert "project/env <secret:MY_TOKEN>" in lab.sweeper("logs", "sweep", "lr=0.01").text
    lab.sweeper("redo", "sweep", "lr=0.01")

    host.power_off()
    assert "sweeper down sweep --discard" in lab.sweeper("status", "sweep").text
    lab.switch_on("lab")
    let_finish(lab)
    lab.write("train.py", lab.laptop.machine.file("project/train.py").read_text().replace("N = 1", "N = 2"))
    lab.laptop.machine.file("project/helper.py").unlink()
    said = lab.sweeper("run", "sweep.yaml", "lr=0.01,0.1,0.3").text
    assert "host was restarted" in said and "reuses its environment" in said
    assert_exact(lab)
    assert [run.metrics["version"] for run in lab.results().runs if run.state == "done"] == [2, 2]
    assert not list(host.file(".sweeper").glob("hosts/*/lab/sky_workdir/helper.py"))
    assert_no_process(host, lab.laptop.machine)


def test_a_failed_or_interrupted_set_up_leaves_nothing_and_the_sweep_can_go_on_here(lab):
    broken = lab.add("broken", env={"UV_CACHE_DIR": "/tmp/empty"})
    slow = lab.add("slow")
    stub = root_of(slow) / "usr/local/stubs/uv"
    stub.write_text("#!/bin/sh\nexec sleep 1000\n")
    stub.chmod(0o755)
    project(lab, [0.01])
    assert (
        "broken could not be set up" in lab.sweeper("run", "sweep.yaml", "--hosts", "broken", status=2).text
    )
    command = lab.start("run", "sweep.yaml", "--hosts", "slow")
    command.until(lambda: named(slow, "sleep"), "the set-up")
    command.signal("INT")
    command.ends(130)
    wait_for(lambda: not processes(slow), "its ssh session to end", 20)
    assert_no_process(broken, slow, lab.laptop.machine)
    lab.sweeper("run", "sweep.yaml")
    assert_exact(lab)


def test_a_head_that_is_cut_off_is_stopped_when_it_returns(lab):
    lab1, lab2 = lab.add("lab1"), lab.add("lab2")
    project(lab, hosts=["lab1", "lab2"])
    lab.sweeper("run", "sweep.yaml", "--detach")
    wait_for(lambda: saved_on(lab.folder_on("lab2")) == {lab1.name, lab2.name}, "both hosts to train")
    lab1._ip(f"link set v{lab1.name} down")
    assert "resumes it on the other hosts" in lab.sweeper("status", "sweep").text
    assert "lab1 could not be told" in lab.sweeper("stop", "sweep").text
    assert_no_process(lab2)
    assert len(list(lab.folder.path.rglob("*.ckpt"))) >= 2, "the copy's checkpoints came home"
    lab1._ip(f"link set v{lab1.name} up")
    wait_for(lab1.is_up, "lab1 to answer")
    assert processes(lab1)
    lab.sweeper("stop", "sweep")
    assert_no_process(lab1, lab2, lab.laptop.machine)
    assert lab.folder_on("lab1"), "what it did meanwhile is not deleted"


def test_a_host_that_cannot_reach_the_head_is_reported(lab):
    lab1, lab2 = lab.add("lab1"), lab.add("lab2")
    subprocess.run(
        [
            "nsenter",
            f"--net={root_of(lab2).parent}/ns/net",
            "ip",
            "route",
            "add",
            "unreachable",
            lab1.address,
        ],
        check=True,
    )
    project(lab, [0.01])
    assert "it cannot reach lab1 at" in lab.sweeper("doctor", "--hosts", "lab1,lab2", status=2).text
    assert "lab2 cannot reach lab1 at" in lab.sweeper("run", "sweep.yaml", "--hosts", "lab1,lab2").text
    assert_exact(lab)
    assert_no_process(lab1, lab2, lab.laptop.machine)


def test_the_head_sends_its_message_and_a_discard_ends_everything(lab):
    lab1, lab2 = lab.add("lab1", TWO_GPUS), lab.add("lab2", TWO_GPUS)
    with lab.world.inside(Inbox, GATEWAY) as inbox:
        lab.laptop.machine.env["NOTIFY_URL"] = inbox.url
        project(lab, (0.1, 0.2, 0.3), hosts=["lab1:0", "lab2"], notify="${oc.env:NOTIFY_URL}")
        watching = lab.start("run", "sweep.yaml")
        watching.until(lambda: saved_on(lab.folder) == {lab1.name, lab2.name}, "both hosts to train")
        assert lab.json("status", "sweep")["leases"][0]["hosts"] == {"lab1": "head", "lab2": "joined"}
        assert "has no open lease" in lab.sweeper("down", "--all").text
        lab.sweeper("down", "sweep", "--discard")
        watching.ends(3)
        assert_no_process(lab1, lab2, lab.laptop.machine)
        assert [title.partition(" after")[0] for title, _ in inbox.messages] == ["sweep was stopped"]
    assert len(lab.results().remote_jobs) == 1, "the command that watched did not start it again"
