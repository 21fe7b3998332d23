"""The real `sweeper` command and the real SkyPilot, against the stand-in cloud.

Each scenario ends by asserting that no machine is left, the bill is within the budget, and the results are whole.
"""

import json
import subprocess

import pytest

from sweeper.store import checkpoints, leases
from sweeper.store.folder import Folder
from tests.standins import wandb_server
from tests.standins.cloud import bucket, lambda_api
from tests.standins.cloud.scene import TRAIN
from tests.standins.cloud.world import GATEWAY, wait_for
from tests.standins.inbox import Inbox

pytestmark = [pytest.mark.cloud, pytest.mark.timeout(1800)]

A10, A6000 = "gpu_1x_a10", "gpu_1x_a6000"


def reasons(scene):
    return [lease.reason for lease in leases.of_sweep(scene.folder)]


def saved_steps(folder):
    """Of the checkpoints that count, for every run that is not done."""
    found = []
    for path in folder.path.glob("runs/*/"):
        attempts = [
            folder.attempt(path.name, one.name) for one in sorted(path.iterdir()) if one.name != "files"
        ]
        found += [one.step for one in checkpoints.committed(attempts) if one.step < 10]
    return found


def test_a_plain_sweep(scene):
    scene.use_bucket()
    scene.config["held"] = [3]
    scene.settings["dashboard"] = True
    others = {
        ".aws/credentials": "[default]\naws_access_key_id = A\naws_secret_access_key = other-secret\n",
        ".runpod/config.toml": '[default]\napi_key = "other-secret"\n',
        "project/.env": "TOKEN=other-secret\n",
        "project/.gitignore": "data/\n",
        "project/data/big.txt": "other-secret\n",
    }
    scene.files |= others | {"project/token.json": '{"token": "needed-secret"}'}
    scene.env["HF_TOKEN"] = "other-secret-too"  # a file with this very value would count as a key file
    scene.config |= {"data": "data/big.txt", "login": "token.json"}

    refused = scene.laptop.sweeper("run", "demo.yaml", status=2).text
    assert "--yes" in refused and "1×A10 on Lambda" in refused and "$1.00" in refused
    assert "AWS_SECRET_ACCESS_KEY" in refused and "data/big.txt, which is left out" in refused
    assert "token.json" in refused
    assert scene.world.rentals == []

    run = scene.run()
    run.until(lambda: scene.printed("step 4") == 3 and scene.printed("step 9") == 2, "two runs to finish")
    run.signal("INT")
    assert "is billing at $0.75 an hour" in run.ends(130).text and "at the latest" in run.text

    [machine] = scene.machines
    assert machine.run("grep -rlI other-secret ~/.sweeper/node/*.json ~/.sky ~/sky_workdir").stdout == ""
    assert (
        machine.run(
            "ls -d ~/.aws ~/.runpod ~/.ssh/sky-cluster-key ~/.sweeper/node/env/lib/*/*/{torch,sky}"
        ).stdout
        == ""
    )
    modes = machine.run("stat -c %a ~/.lambda_cloud/lambda_keys ~/.sweeper/node/secrets.json ~/.sky").stdout
    assert modes.split() == ["600", "600", "700"]
    copies = machine.run("find ~/sky_workdir/ ~/.sweeper -name token.json -printf '%m '").stdout
    assert set(copies.split()) == {"600"}
    assert bucket.SECRET not in machine.run("ps axww; cat ~/.sky/sky_app/* /tmp/sky_setup*").stdout

    status = scene.laptop.json("status", "demo")
    assert status["state"] == "running"
    assert "step 4 on " + machine.name in scene.laptop.sweeper("logs", "demo", "x=3").text
    shell = subprocess.Popen(
        scene.laptop.machine.command("bash", "-c", status["leases"][0]["ssh"] + " -tt"),
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
    )

    board = scene.laptop.start("dashboard", "demo")
    link = board.until(
        lambda: board.text.partition("signs you in once: ")[2], "the dashboard's link"
    ).split()[0]
    signed_in = f"curl -sL -c /tmp/jar -o /dev/null -w '%{{url_effective}}' {link} | cut -d/ -f1-3"
    nodes = scene.laptop.machine.run(f"curl -s -b /tmp/jar $({signed_in})/nodes?view=summary").stdout
    assert json.loads(nodes)["result"] is True

    page = scene.laptop.start("ui", "demo", "--no-open")
    address = page.until(lambda: "Ctrl-C" in page.text and page.text.split()[0], "the page's address")
    asked = json.dumps({"shown": {"status": "", "now": ""}, "run": ""})
    sections = f"curl -s -d '{asked}' '{address.replace('/?', '/sections?')}'"
    shown = page.until(
        lambda: "is billing at" in (text := scene.laptop.machine.run(sections).stdout) and text, "the lease"
    )
    assert "of $1.00" in shown and "$0.75 an hour" in shown and "x=3" in shown and "A10" in shown
    signed_in = signed_in.replace(link, f"'{address.replace('/?', '/dashboard?')}'")
    nodes = scene.laptop.machine.run(f"rm /tmp/jar; curl -s -b /tmp/jar $({signed_in})/nodes?view=summary")
    assert json.loads(nodes.stdout)["result"] is True
    page.signal("INT")
    page.ends(0)

    attached = scene.run()
    attached.until(lambda: "watching it" in attached.text, "the second run to attach")
    assert shell.poll() is None
    scene.let_go()
    assert "stray-1.txt" in attached.ends(0).text
    board.ends(0)
    shell.kill()
    shell.wait()

    assert scene.api.launches == [(A10, "us-east-1")]
    assert scene.assert_settled() < 0.01
    scene.assert_whole()
    assert len(list(scene.folder.path.glob("strays/*/stray-?.txt"))) == 3
    assert (scene.folder.report / "index.html").exists()
    secrets = [bucket.SECRET.encode(), lambda_api.KEY.encode(), b"needed-secret"]
    assert not [
        path
        for path in scene.folder.path.rglob("*")
        if path.is_file() and any(secret in path.read_bytes() for secret in secrets)
    ]
    assert "Nothing is left to run" in scene.run().ends(0).text


def test_failover(scene):
    """With results in W&B, and a provider whose first answers to a release are errors."""
    with (
        scene.world.inside(wandb_server.WandbServer, GATEWAY) as wandb,
        scene.world.inside(Inbox, GATEWAY) as inbox,
    ):
        scene.env |= wandb.environment
        del scene.cloud["results"], scene.settings["wandb"]
        scene.settings["notify"] = inbox.url
        scene.api.sold_out, scene.api.taken = {(A10, "us-east-1")}, {(A10, "us-west-1")}
        scene.api.failing_terminations = 2
        said = scene.run().ends(0).text
        assert said.count("Renting") == 2 and "insufficient-capacity" in said and "WANDB_API_KEY" in said
        [(title, body)] = inbox.messages
        assert title.startswith("demo finished") and "Cost so far: $" in body and "releases itself" in body
        assert scene.api.launches == [(A6000, "us-east-1")]
        [lease] = [lease for lease in leases.of_sweep(scene.folder) if lease.start]
        kept = [one for one in wandb.artifacts.values() if lease.id in one.name and one.state == "COMMITTED"]
        assert len(kept) in (
            1,
            2,
        )  # the release may come between the last version and the deleting of its parent
        assert wandb.named("x=3").history[-1]["total"] == 135
        scene.assert_settled()
        scene.assert_whole()

        scene.laptop.machine.run("rm -r project/sweeps/demo/runs").check_returncode()
        scene.laptop.sweeper("pull", "demo")
        scene.assert_whole()


def test_each_machine_that_fails_its_set_up_is_given_back(scene):
    """In turn it cannot release itself, the user's setup fails, SkyPilot's does, and its GPU is the wrong one."""
    laptop, rentals = scene.laptop, scene.world.rentals
    scene.api.allowed = laptop.machine.address
    said = scene.run().ends(3).text
    assert "could not have released itself" in said and "401" in said and "may sleep" not in said
    [rental] = rentals  # the key would fare no better on another
    assert rental.ended_by == laptop.machine.address
    assert not rental.machine.file(".sweeper/node/env").exists()
    scene.assert_settled()

    scene.api.allowed = None
    laptop.machine.write("project/task.yaml", "setup: |\n  echo the mirror is down\n  exit 7\n")
    said = scene.run("sweeper.cloud.task=task.yaml").ends(2).text
    assert "the mirror is down" in said and "setup failed" in said
    assert len(rentals) == 2  # another machine would fail alike
    scene.assert_settled()

    laptop.machine.write(
        "project/task.yaml",
        "envs: {WORD: mended}\nsetup: python -c 'import sweeper' && echo $WORD >/tmp/set-up\n",
    )
    scene.api.flaws += [{"broken_runtime": True}, {"card": "Tesla T4", "gpu_mib": 15360}]
    said = scene.run("sweeper.cloud.task=task.yaml").ends(0).text
    assert "SkyPilot could not set it up" in said and "its GPU is Tesla T4, not A10" in said
    broken, wrong, good = rentals[2:]
    assert broken.ended <= wrong.started and wrong.ended <= good.started
    assert not wrong.machine.file(".sweeper/node/env").exists()  # nothing was installed on paid time
    assert (good.machine.disk / "tmp/set-up").read_text() == "mended\n"
    sessions = scene.results().history.sessions.values()
    assert {span.gpus[0].card for session in sessions for span in session.spans} == {
        good.machine.hardware.card
    }
    scene.assert_settled()
    scene.assert_whole()


@pytest.mark.ci
def test_the_laptop_is_killed_mid_launch(scene):
    """First only sweeper is killed. Then the whole laptop goes, on a machine where autodown is never armed."""
    run = scene.run()
    run.until(lambda: scene.world.rentals, "a machine")
    run.signal("KILL")
    wait_for(lambda: reasons(scene) == ["sweeper was killed during the launch"], "the guard to release it")
    assert scene.world.billing == []

    scene.api.flaws.append({"broken_runtime": True})
    run = scene.run("sweeper.cloud.boot_timeout=100s")
    run.until(
        lambda: scene.machines[1:] and scene.machines[1].file(".sweeper/node/watchdog.lock").exists(),
        "the watchdog",
    )
    scene.laptop.switch_off()
    wait_for(lambda: not scene.world.billing, "the machine to release itself", 600)
    assert scene.world.rentals[1].ended_by == scene.machines[1].address

    scene.laptop.switch_on()
    assert "should have ended" in scene.laptop.sweeper("status", cwd="").text
    scene.laptop.sweeper("down", "--all", cwd="")
    assert "should have ended" not in scene.laptop.sweeper("status", cwd="").text
    scene.run().ends(0)
    scene.assert_settled()
    scene.assert_whole()


@pytest.mark.ci
def test_a_lambda_machine_releases_itself_though_its_ray_dies_with_the_laptop_gone(scene, tmp_path):
    scene.use_bucket()
    scene.config["held"] = [1, 2, 3]
    run = scene.run()
    run.until(lambda: scene.printed("step 4") == 3, "the runs to be under way")
    scene.laptop.switch_off()
    ours = "ps -o pid=,comm= --ppid $(cat ~/.sweeper/node/sweep/.lock) | awk '$2 == \"raylet\" {print $1}'"
    scene.machines[0].run(f"kill -9 $({ours})").check_returncode()
    there = Folder(scene.machines[0].file(".sweeper/node/sweep"))
    wait_for(lambda: len(list(there.journals.glob("*.jsonl"))) == 2, "the controller to start over")
    scene.let_go()
    wait_for(lambda: not scene.world.billing, "the machine to release itself")
    [rental] = scene.world.rentals
    assert rental.ended_by == rental.machine.address
    assert not any(run.state == "done" for run in scene.results().runs)

    scene.bucket.download(tmp_path)
    scene.assert_whole(folder=Folder(next(tmp_path.iterdir())))  # the bucket's copy is a sweep folder
    scene.laptop.switch_on()
    assert "3 done" in scene.laptop.sweeper("pull", "demo").text
    assert scene.assert_settled() < 0.01
    scene.assert_whole()


def test_a_vanished_machine(scene):
    """The project has a locked environment of its own, on Python 3.10, and its code is edited during the sweep."""
    scene.files["project/train.py"] = f"import sys, six\nassert sys.version_info < (3, 11)\n{TRAIN}"
    scene.files["project/pyproject.toml"] = (
        '[project]\nname = "demo"\nversion = "1"\nrequires-python = "==3.10.*"\ndependencies = ["six"]\n'
    )
    scene.settings["python"] = ".venv"
    scene.cloud |= {"spot": True, "mirror_checkpoints_every": "2s"}
    scene.config |= {"held": [3], "step_s": 0.5}
    tools = scene.world.image.path / "tools/bin"
    synced = scene.laptop.machine.run(
        f"cd project && {tools}/uv sync --no-cache --link-mode=copy --python {tools}/python3.10"
    )
    assert synced.returncode == 0, synced.stderr
    run = scene.run()
    run.until(lambda: scene.printed("step 9") == 2 and saved_steps(scene.folder), "a mirrored checkpoint")
    run.until(lambda: sum(one.state == "done" for one in scene.results().runs) == 2, "two runs to be done")
    scene.laptop.machine.file("project/train.py").write_text("half way through an edit (")
    scene.api.machines.lose(scene.world.rentals[0])
    run.until(lambda: len(scene.world.rentals) == 2, "another machine")
    step = max(saved_steps(scene.folder))
    scene.let_go()
    assert "went away" in run.ends(0).text

    assert scene.api.launches == [(A10, "us-east-1"), (A10, "us-west-1")]
    results = scene.results()
    assert [len(run.attempts) for run in results.runs] == [1, 1, 2]
    assert (
        results.attempt_dir(results.runs[2].attempts[1]).output.read_text().count("step ") == 10 - step < 10
    )
    scene.assert_settled()
    scene.assert_whole()


@pytest.mark.ci
def test_a_hung_run_at_the_budgets_end(scene):
    """The controller hangs too, with the laptop gone. A higher budget then continues from the checkpoint."""
    scene.use_bucket()
    scene.cloud["budget_usd"] = 0.11  # under nine minutes
    scene.config |= {"held": [3], "step_s": 0.5}
    run = scene.run()
    run.until(
        lambda: (
            sum(one.state == "done" for one in scene.results().runs) == 2
            if scene.printed("step 4") == 3
            else False
        ),
        "two runs",
    )
    scene.laptop.switch_off()
    scene.machines[0].run("kill -STOP $(cat ~/.sweeper/node/sweep/.lock)").check_returncode()
    wait_for(lambda: not scene.world.billing, "the budget's end", 600)

    scene.laptop.switch_on()
    assert "The controller hung" in scene.laptop.sweeper("pull", "demo").text
    scene.assert_settled()
    scene.assert_whole([1, 2])
    assert "is left of the budget" in scene.run().ends(3).text
    [step] = saved_steps(scene.folder)

    run = scene.run("sweeper.cloud.budget_usd=0.5")
    run.until(lambda: len(scene.world.rentals) == 2, "another machine")
    scene.let_go()
    run.ends(0)
    assert scene.printed(f"step {step} on {scene.machines[1].name}") == 1 and scene.printed("step 0 ") == 3
    scene.assert_settled(0.5)
    scene.assert_whole()


def test_a_dead_watchdog_and_an_open_shell(scene):
    """SkyPilot's autodown is the last guard."""
    scene.use_bucket()
    scene.config["held"] = [1, 2, 3]
    assert "at the latest" in scene.run("--detach").ends(0).text
    [machine], [lease] = scene.machines, scene.laptop.json("status", "demo")["leases"]
    machine.run("kill -9 $(lsof -t ~/.sweeper/node/watchdog.lock)").check_returncode()
    shell = scene.laptop.machine.command("bash", "-c", f"{lease['ssh']} -tt")
    with subprocess.Popen(shell, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as shell:
        scene.let_go()
        wait_for(lambda: not scene.world.billing, "autodown", 600)
        assert shell.poll() is None
        shell.kill()
    assert "Terminating head node" in machine.file(".sky/skylet.log").read_text()
    scene.laptop.sweeper("pull", "demo")
    scene.assert_settled()
    scene.assert_whole()


def test_two_machines(scene):
    scene.api.types = {A10: lambda_api.TYPES[A10]}
    scene.settings |= {
        "min_seconds": 1800,
        "tflop": 1,
        "resources": {"gpus": 1, "per_gpu": 1},
        "grid": {"x": [1, 2]},
    }
    scene.cloud |= {"finish_within": "45m", "budget_usd": 3.0}
    scene.config["held"] = [1, 2]
    scene.cloud["task"] = "task.yaml"
    scene.files["project/task.yaml"] = "setup: echo 1 > made-by-setup.txt\n"
    scene.files["project/train.py"] = TRAIN.replace(
        "    state = {",
        "    open('made-by-setup.txt')\n    print('on', socket.gethostname(), flush=True)\n    state = {",
    )
    run = scene.run()
    run.until(lambda: scene.printed("step 4") == 2, "a run on each machine")
    assert [scene.printed(f"on {machine.name}") for machine in scene.machines] == [1, 1]
    head = scene.machines[0]
    join = f"timeout 100 ~/.sweeper/node/env/bin/ray health-check --address {head.address}:6390"
    assert head.run(f"RAY_AUTH_MODE=disabled {join}").returncode == 1
    token = "RAY_AUTH_MODE=token RAY_AUTH_TOKEN_PATH=~/.sweeper/node/ray-token"
    assert head.run(f"{token} {join}").returncode == 0

    worker = scene.machines[1]
    ours = "ps -eo pid=,comm=,args= | awk '$2 == \"raylet\" && /:6390/ {print $1}'"
    for machine in (worker, head):  # each one's Ray dies, and the worker gets a run again
        wait_for(
            lambda machine=machine: machine.run("pgrep -f 'grep.-qs[a]'").returncode == 1, "no boot timer"
        )
        attempts = scene.printed(f"on {worker.name}")
        machine.run(f"kill -9 $({ours})").check_returncode()
        run.until(lambda attempts=attempts: scene.printed(f"on {worker.name}") > attempts, "Ray to be mended")
    scene.let_go()
    run.ends(0)
    assert len(scene.world.rentals) == 2
    assert len(list(scene.folder.path.glob("strays/**/stray-?.txt"))) == 2
    assert scene.assert_settled() < 0.01
    scene.assert_whole()
