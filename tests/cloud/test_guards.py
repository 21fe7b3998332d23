"""The guards around a lease: the timer that starts at boot, a mended Ray, and messages that must arrive."""

import base64
import json
import os
import runpy
import shlex
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import jinja2
import psutil
import pytest
import yaml

from sweeper import notify, process_tree
from sweeper.backends.cloud.machine import job as node_job
from sweeper.backends.cloud.providers import boot_timer, direct
from sweeper.backends.remote import node_paths, ray_cluster, release
from sweeper.engine.ray import restart
from sweeper.store import leases
from tests.cloud.folder_provider import new_sweep, ordered
from tests.cloud.test_node import OBEDIENT, Job, home  # noqa: F401 (a fixture)
from tests.cloud.test_providers import BOOT, rent
from tests.project import wait_for
from tests.standins.cloud import runpod_api, vast_api
from tests.standins.inbox import Inbox

NEVER = 1e10


def program(folder, name, lines):
    (folder / name).write_text(f"#!/bin/sh\n{lines}\n")
    (folder / name).chmod(0o755)


class Booted:
    """Runs a start script with only harmless programs on its PATH. Its pauses are short, and are counted."""

    def __init__(self, path):
        self.path, self.programs = path, path / "programs"
        self.programs.mkdir()
        for name in ("bash", "setsid", "grep", "date", "sed", "cat", "mkdir", "chmod", "touch", "stat"):
            (self.programs / name).symlink_to(shutil.which(name))
        (self.programs / "python3").symlink_to(sys.executable)
        program(self.programs, "sleep", f"echo $1 >>{path}/pauses; exec {shutil.which('sleep')} 0.02")
        program(self.programs, "shutdown", f"echo shutdown $* >>{path}/calls")

    def run(self, script, sees=None, **variables):
        """Of this computer's processes, it sees only `sees`."""
        script = script.replace("/proc/[0-9]*/", f"/proc/{sees or os.getpid()}/")
        env = {"PATH": str(self.programs), "HOME": str(self.path), "BOOTED": str(self.path)} | variables
        subprocess.run([self.programs / "bash", "-c", script], env=env, check=True)

    def lines(self, name):
        return (self.path / name).read_text().splitlines() if (self.path / name).exists() else []

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("BOOTED") == str(self.path):
                    found.append(process)
        return found


@pytest.fixture
def booted(tmp_path):
    machine = Booted(tmp_path)
    yield machine
    while left := machine.processes():
        process_tree.kill(left)


def boot(booted, api, cloud):
    """Run the script with which the provider's first instance starts, and return the instance."""
    instance = next(iter(api.instances))
    api.clock.sleep(60)
    api.clock = SimpleNamespace(monotonic=lambda: sum(map(int, booted.lines("pauses"))) + NEVER)
    (booted.programs / "curl").symlink_to(shutil.which("curl"))
    if cloud == "lambda":
        booted.run(api.user_data[instance])
    elif cloud == "vast":
        booted.run(api.orders[0]["onstart"], **vast_api.container(instance))
    else:
        script = base64.b64decode(api.orders[0]["args"].split()[3]).decode()
        booted.run(script.partition("; command -v")[0], **runpod_api.container(instance))
    return instance


@pytest.mark.parametrize("cloud", direct.APIS)
def test_a_machine_that_nobody_claims_ends_itself_after_an_outage_too(account, booted, tmp_path, cloud):
    api = account(cloud)
    rent(tmp_path, cloud)
    api.exchanges.clear()
    api.failure = 502, b"Bad Gateway"
    boot(booted, api, cloud)
    wait_for(lambda: len(api.exchanges) > 2)
    api.failure = None
    wait_for(lambda: not api.instances)
    if cloud != "lambda":
        script = str(api.orders) + base64.b64decode(api.orders[0].get("args", "a b c ==").split()[3]).decode()
        assert direct.APIS[cloud]().key not in script
        assert BOOT.public_key in (tmp_path / ".ssh/authorized_keys").read_text()
        assert (tmp_path / node_paths.OWN_KEY).stat().st_mode & 0o777 == 0o600


def test_on_lambda_it_ends_no_other_machine_and_shows_its_key_in_no_command_line(account, booted, tmp_path):
    api = account("lambda")
    for _ in range(2):
        rent(tmp_path, "lambda")
    _, theirs = api.instances
    ours = boot(booted, api, "lambda")
    wait_for(lambda: ours not in api.instances)
    rounds = len(booted.lines("pauses"))
    wait_for(lambda: len(booted.lines("pauses")) > rounds + 4)
    assert list(api.instances) == [theirs]
    for process in booted.processes():
        with suppress(psutil.Error):
            assert direct.APIS["lambda"]().key not in str(process.cmdline())


def test_a_pod_that_may_not_delete_itself_stops(account, booted, tmp_path):
    api = account("runpod")
    rent(tmp_path, "runpod")
    api.pod_key_methods.remove("DELETE")
    pod = boot(booted, api, "runpod")
    wait_for(lambda: api.instances[pod].get("status") == "EXITED")


def test_the_timer_waits_for_its_time(booted):
    booted.run(boot_timer.command(NEVER, "shutdown"))
    wait_for(lambda: len(booted.lines("pauses")) > 3)
    assert not booted.lines("calls")


def test_the_timer_leaves_a_machine_to_its_watchdog_whatever_its_home(booted, tmp_path):
    (base := tmp_path / "a container" / node_paths.BASE).mkdir(parents=True)
    shutil.copy(node_paths.SCRIPTS / "watchdog.sh", base)
    (booted.programs / "flock").symlink_to(shutil.which("flock"))
    (booted.programs / "nohup").symlink_to(shutil.which("nohup"))
    booted.run(
        f"bash ~/{node_paths.BASE}/watchdog.sh start {NEVER:.0f} {NEVER:.0f} one", HOME=str(base.parents[1])
    )
    watchdog = wait_for(lambda: [one for one in booted.processes() if (base / "watchdog.lock").exists()])[0]
    booted.run(boot_timer.command(0, "shutdown"), sees=watchdog.pid)

    def is_timing():
        with suppress(psutil.Error):
            return any("grep -qsa" in str(one.cmdline()) for one in booted.processes())
        return True

    wait_for(lambda: "20" in booted.lines("pauses") and not is_timing())
    assert not booted.lines("calls")


def node_config(cloud, **variables):
    """Return what SkyPilot's own template asks the cloud for."""
    import sky

    text = (Path(sky.__file__).parent / "templates" / f"{cloud}-ray.yml.j2").read_text()
    text = text[text.index("available_node_types:") : text.index("head_node_type:")]
    unset = dict.fromkeys(("user_data", "gpu", "machine_image", "tpu_node_name"))
    rendered = jinja2.Template(text.replace("|tojson", "").replace("| tojson", "")).render(
        unset | {"labels": {}, "volumes": []} | variables
    )
    [kind] = yaml.safe_load(rendered)["available_node_types"].values()
    return kind["node_config"]


def test_on_aws_it_shuts_down_and_that_deletes_the_machine(booted):
    config = node_config("aws", runcmd=["echo the user has one too"])
    before = yaml.safe_load(config["UserData"])
    boot_timer.add_to(config, "aws", 0)
    after = yaml.safe_load(config["UserData"])
    assert config["InstanceInitiatedShutdownBehavior"] == "terminate"
    assert config["UserData"].startswith("#cloud-config\n")
    timer = after["runcmd"].pop(0)
    assert after == before
    booted.run(timer)
    assert wait_for(lambda: booted.lines("calls"))[0] == "shutdown -h now"


@pytest.mark.parametrize(
    ("cloud", "url"),
    [
        ("gcp", "https://compute.googleapis.com/compute/v1/projects/12/zones/us-east1-b/instances/head"),
        ("azure", "https://management.azure.com/subscriptions/1/virtualMachines/head?api-version=2024-07-01"),
    ],
)
def test_on_gcp_and_azure_it_deletes_itself_with_its_own_token(booted, cloud, url):
    """This curl opens no connection."""
    answers = f"""case "$*" in
        *DELETE*) echo "$(cat) $*" >>{booted.path}/calls ;;
        *Google*/token | *Metadata:true*/token?resource=*) echo '{{"access_token":"t.0-k","expires_in":1}}' ;;
        *Google*/instance/zone) printf projects/12/zones/us-east1-b ;;
        *Google*/instance/name) printf head ;;
        *Metadata:true*/resourceId?format=text*) printf /subscriptions/1/virtualMachines/head ;;
    esac"""
    program(booted.programs, "curl", answers)
    config = node_config(cloud, cloud_init_setup_commands=["#cloud-config", "runcmd: [theirs]"])
    boot_timer.add_to(config, cloud, 0)
    if cloud == "gcp":
        script = {item["key"]: item["value"] for item in config["metadata"]["items"]}["startup-script"]
    else:
        script, _ = yaml.safe_load(config["azure_arm_parameters"]["cloudInitSetupCommands"])["runcmd"]
    booted.run(script)
    call = wait_for(lambda: booted.lines("calls"))[0]
    assert call.startswith("Authorization: Bearer t.0-k ") and call.endswith(f"-H @- {url}")


@pytest.mark.parametrize(("action", "login_works"), [("see", True), ("see", False), ("end", False)])
def test_on_azure_the_machine_logs_in_as_itself(tmp_path, monkeypatch, capsys, action, login_works):
    from sky import provision

    program(tmp_path, "az", f"echo $* >{tmp_path}/login; {str(login_works).lower()}")
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(subprocess, "run", lambda argv, run=subprocess.run, **options: run(
        [tmp_path / argv[0], *argv[1:]], **options
    ))  # fmt: skip
    os.environ["HOME"], ended = str(tmp_path), []
    (tmp_path / ".sky").mkdir()
    cluster = {"cluster_name": "one", "max_workers": 0, "provider": {"module": "sky.provision.azure"}}
    (tmp_path / ".sky/sky_ray.yml").write_text(json.dumps(cluster))
    monkeypatch.setattr(provision, "query_instances", lambda *_: {"head": ("UP", None)})
    monkeypatch.setattr(provision, "terminate_instances", lambda *words: ended.append(words[:2]))
    with suppress(subprocess.CalledProcessError):
        runpy.run_path(str(node_paths.SCRIPTS / "terminate.py"))["main"](action)
    assert (tmp_path / "login").read_text().startswith("login --identity")
    assert capsys.readouterr().out == "role\n" * login_works
    assert ended == [("azure", "one")] * (action == "end")


class Rays(list):
    """Takes the place of the class that starts a machine's part of the Ray, and lists those that it has started."""

    def __init__(self, dying):
        self._dying = dying

    def __call__(self, *_):
        dies = len(self) < self._dying
        ray = SimpleNamespace(address="head:1", variables={}, died=lambda: dies, has_ended=False)
        ray.end = lambda: setattr(ray, "has_ended", True)
        self.append(ray)
        return ray


@pytest.mark.parametrize("dying", [2, 99])
def test_a_worker_starts_its_dead_ray_again_or_else_releases_itself(home, monkeypatch, dying):  # noqa: F811
    rays, head_is_gone = Rays(dying), threading.Event()
    monkeypatch.setattr(node_job, "SharedHostRay", rays)
    monkeypatch.setattr(ray_cluster, "is_up", lambda _: not head_is_gone.is_set())
    (worker := threading.Thread(target=node_job.serve_head, args=["head", "here", home], daemon=True)).start()
    if dying <= restart.MOST:
        wait_for(lambda: len(rays) > dying)
        assert (home / node_paths.DEADLINE).stat().st_mtime > 0
        head_is_gone.set()
    worker.join(60)
    assert len(rays) == 1 + min(dying, restart.MOST) and all(ray.has_ended for ray in rays)
    assert (home / node_paths.DEADLINE).stat().st_mtime == 0


@pytest.mark.parametrize("dying", [1, 99])
def test_the_head_starts_its_dead_ray_again_or_else_saves_and_goes(home, dying):  # noqa: F811
    job, rays = Job(home, OBEDIENT), Rays(dying)
    job.thread = threading.Thread(target=node_job.CloudJob(job.machine, lambda: rays()).run, daemon=True)
    job.start()
    if dying == 1:
        wait_for(lambda: len(rays) == 2)
        (home / node_paths.STOP).touch()
    job.assert_saved_and_released()
    assert len(rays) == 1 + min(dying, restart.MOST) and all(ray.has_ended for ray in rays)
    assert "Ray died" in job.lease.machine.warnings[0]
    assert ("Ray died" in job.lease.machine.why) is (dying > 1)


@contextmanager
def senders(monkeypatch):
    """Yield the processes that are started to send messages."""
    started = []

    def start(*arguments, real=subprocess.Popen, **options):
        started.append(real(*arguments, **options))
        return started[-1]

    monkeypatch.setattr(subprocess, "Popen", start)
    try:
        yield started
    finally:
        for process in started:
            process.kill()


@pytest.fixture
def unreleased(tmp_path, monkeypatch):
    """Yields an inbox that is out of order, a lease, and a call that fails to release it."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(release, "PAUSES_S", ())
    lease = ordered(new_sweep(tmp_path / "s"))

    def terminate(_):
        raise release.NoAnswer("offline")

    def fail():
        with pytest.raises(release.StillBilling):
            release.release(lease, SimpleNamespace(terminate=terminate), "")

    with Inbox() as inbox:
        inbox.is_broken = True
        release.keep_urls(lease, {"SWEEPER_NOTIFY_1": inbox.url})
        yield inbox, lease, fail


def test_still_billing_is_sent_until_it_arrives_and_then_no_more(unreleased, monkeypatch):
    inbox, lease, fail = unreleased
    with senders(monkeypatch) as started:
        fail()
        wait_for(lambda: inbox.refused)
        started[0].kill()  # as when the computer restarts
        started[0].wait()
        inbox.refused = 0
        fail()
        wait_for(lambda: inbox.refused)
        fail()
        started[2].wait(60)  # the second is still at it
        inbox.is_broken = False
        started[1].wait(60)
        fail()
    [(title, body)] = inbox.messages
    assert len(started) == 3 and "may still be billing" in title and lease.id in body


def test_still_billing_is_dropped_once_the_machine_is_released(unreleased, monkeypatch):
    inbox, lease, fail = unreleased
    with senders(monkeypatch) as started:
        fail()
        wait_for(lambda: inbox.refused)
        leases.write(release.release(lease, SimpleNamespace(terminate=lambda _: True), ""), "collected")
        started[0].wait(60)
    assert not inbox.messages


def test_a_machine_sends_its_messages_until_they_arrive(home, monkeypatch):  # noqa: F811
    machine = Job(home, "").machine
    with Inbox() as inbox, senders(monkeypatch) as started:
        inbox.is_broken = True
        monkeypatch.setenv(f"{notify.NOTIFY_VARIABLE}1", inbox.url)
        machine.notify("a machine is still billing", "text")
        wait_for(lambda: inbox.refused)
        inbox.is_broken = False
        started[0].wait(60)
    assert [body for _, body in inbox.messages] == ["text"]


@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), 9)"])
@pytest.mark.parametrize(("platform", "name"), [("darwin", "caffeinate"), ("linux", "systemd-inhibit")])
def test_the_computer_is_kept_awake_no_longer_than_sweeper_needs_it(tmp_path, platform, name, ending):
    log = tmp_path / "log"
    program(tmp_path, name, f"echo held >>{log}; {shlex.quote(shutil.which('cat'))}; echo freed >>{log}")
    code = f"""
import os, sys, time
from sweeper.backends.cloud.awake import keeping_awake
sys.platform = {platform!r}
with keeping_awake():
    while not os.path.exists({str(log)!r}): time.sleep(0.01)
    print(open({str(log)!r}).read(), flush=True)
    {ending}
"""
    done = subprocess.run(
        [sys.executable, "-c", code], env={"PATH": str(tmp_path)}, capture_output=True, text=True
    )
    assert "freed" not in done.stdout and not done.stderr
    wait_for(lambda: log.read_text() == "held\nfreed\n")


def test_a_computer_that_cannot_be_kept_awake_rents_all_the_same(tmp_path, monkeypatch):
    from sweeper.backends.cloud.awake import keeping_awake

    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(FileNotFoundError, match="the body's own"), keeping_awake():
        raise FileNotFoundError("the body's own")
