"""What needs no root: naming hosts, judging them, the link between them, and when a head counts as dead."""

import os
import subprocess
from pathlib import Path

import pytest

from sweeper.app.plan import make_plan
from sweeper.app.request import Request
from sweeper.backends.remote import install
from sweeper.backends.remote.provider import NoAnswer
from sweeper.backends.remote.release import release
from sweeper.backends.ssh import choosing, connection, provider, survey
from sweeper.backends.ssh.connection import SCRIPT
from sweeper.backends.ssh.host import link
from sweeper.errors import SweeperError, Unfinished
from sweeper.model import GIB, Run
from sweeper.settings.hosts import SshHost
from sweeper.store import leases
from sweeper.store.folder import Folder
from sweeper.store.remote.job import ReleaseReason
from sweeper.store.results import Results
from tests.cloud.folder_provider import Work, new_sweep
from tests.folders import Writer

PLAIN = "system=Linux\nhostname={0}\ncores=8\nmemory_kib=67108864\nfree_kib=99999999\naddresses=10.0.0.{0}\n"
GPUS = "gpu=0, GPU-aa, 24576, 1, 8.6, NVIDIA A10\ngpu=1, GPU-bb, 16384, 9216, 7.5, Tesla T4\ncuda=12.4\n"


@pytest.fixture
def planned(project, monkeypatch):
    project.code("def main(cfg): pass")
    monkeypatch.chdir(project.path)

    def plan(section, **flags):
        project.config(hosts=section, resources={"gpus": 1})
        return make_plan(Request("s.yaml", **flags), to_run="local" not in flags)

    return plan


@pytest.mark.parametrize(
    ("section", "flag", "expected"),
    [
        ("lab1", None, [("lab1", None)]),
        (["lab1:0", 2, "me@lab2"], None, [("lab1", [0, 2]), ("me@lab2", None)]),  # as YAML reads [lab1:0,2,…]
        (None, " lab1:1,0 , 10.0.0.7,", [("lab1", [0, 1]), ("10.0.0.7", None)]),
        (["a", {"name": "b", "gpus": "2,3"}], "b,c", [("b", [2, 3]), ("c", None)]),
        ([{"name": "b", "gpus": [2]}], "b:0", [("b", [0])]),
    ],
)
def test_hosts_come_from_the_flag_and_their_settings_from_the_config(planned, section, flag, expected):
    plan = planned(section, hosts=flag)
    assert plan.mode == "hosts" and [(host.name, host.gpus) for host in plan.launch.hosts] == expected


@pytest.mark.parametrize(
    ("section", "flag", "said"),
    [
        (None, "-v", "is not a host's name"),
        (None, "lab 1", "is not a host's name"),
        (None, "lab1:2222", "put ports and options in ~/.ssh/config"),
        (None, "lab1,0", "'0' is not a host"),
        (None, ",", "names no host"),
        (None, "a:0,a:1", "a is listed twice"),
        ([False], None, "Put the name in quotes"),
        ([{"name": "a", "gpus": 2}], None, r"such as \[0, 1\]"),
        ([{"name": "a", "gpus": []}], None, "at least one GPU"),
        ([{"name": "a", "gpu": [0]}], None, "gpu"),
        *(
            ([{"name": "a", "dir": one}], None, "for sweeper alone")
            for one in ("~", "/", "~/", "$S/x", "a/..")
        ),
        ([{"name": "a", "address": "lab1"}], None, "not an IPv4 address"),
    ],
)
def test_a_mistake_gets_a_sentence(planned, section, flag, said):
    with pytest.raises(SweeperError, match=said) as raised:
        planned(section, hosts=flag)
    assert ("--hosts" if flag else "sweeper.hosts") in str(raised.value)


def test_local_overrides_the_section(planned):
    assert planned(["lab1"], local=True).mode == "local"


def surveyed(monkeypatch, answers, takes_gpus=True, **settings):
    monkeypatch.setattr(connection, "call", lambda name, *_: answers[name])
    return survey.survey_all([SshHost(name=name, **settings) for name in answers], takes_gpus)


def test_this_machine_can_be_surveyed_and_is_not_written_to(tmp_path):
    script = SCRIPT.read_text()
    env = {"HOME": str(tmp_path), "PATH": os.environ["PATH"], "SSH_CONNECTION": "10.0.0.1 5 10.0.0.2 22"}
    said = subprocess.check_output(["bash", "-s", "survey", "a/b"], input=script, env=env, text=True)
    found = survey.read(SshHost(name="here"), said, takes_gpus=False)
    if os.uname().sysname == "Linux":
        assert not found.problem and found.address == "10.0.0.2" and found.machine.memory_bytes > GIB
    assert found.problem or found.machine.id == os.uname().nodename
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("more", "gpus", "ids", "driver"),
    [
        ("", None, ["0", "1"], (12.4, 75)),
        ("", [0], ["0"], (12.4, 86)),
        ("visible=GPU-b\n", None, ["1"], (12.4, 75)),
        ("visible=1\n", [0], ["0"], (12.4, 86)),
        ("visible=\n", None, [], None),
    ],
)
def test_only_the_allowed_gpus_are_used_and_choose_the_torch(monkeypatch, more, gpus, ids, driver):
    [found] = surveyed(monkeypatch, {"a": PLAIN.format(1) + GPUS + more}, gpus=gpus)
    assert [gpu.id for gpu in found.machine.gpus] == ids and found.driver == driver


def test_the_install_goes_by_a_hosts_driver(tmp_path, monkeypatch):
    (tmp_path / "driver.json").write_text("[12.4, 75]")
    monkeypatch.setattr(install, "choose", lambda _, *driver: (None, asked.append(driver)))
    asked = []
    assert install.main(tmp_path, tmp_path) == install.NO_BUILD and asked == [(12.4, 75)]


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        ("system=Darwin\n", "must run Linux"),
        ("", "must run Linux"),
        (PLAIN.format(2) + "missing=flock\n", "lacks flock"),
        (PLAIN.format(2) + "unwritable=/scratch\n", "write to /scratch"),
        (PLAIN.format(2).replace("99999999", "9000"), "free for .sweeper/hosts"),
        (PLAIN.format(2) + "gpu_error=Driver/library version mismatch\n", "version mismatch"),
        (PLAIN.format(2), "has no GPU"),
        (PLAIN.format(1) + GPUS, "the same machine as a"),
        (PLAIN.format(2).replace("10.0.0.2", "127.0.0.1 fe80::1") + GPUS, "no IPv4 address"),
    ],
)
def test_an_unsuitable_host_is_named_and_the_rest_go_on(monkeypatch, answer, said):
    good, bad = surveyed(monkeypatch, {"a": PLAIN.format(1) + GPUS, "b": answer})
    assert not good.problem and said in bad.problem and not bad.may_return


def test_a_gpu_that_a_host_lacks_is_named(monkeypatch):
    [found] = surveyed(monkeypatch, {"a": PLAIN.format(1) + GPUS}, gpus=[1, 4])
    assert found.problem == "has no GPU 4. nvidia-smi lists: 0, 1"


def test_the_head_is_a_host_that_fits_every_run(monkeypatch, tmp_path):
    small = PLAIN.format(1) + GPUS.partition("\n")[2]
    found = surveyed(monkeypatch, {"small": small, "big": PLAIN.format(2) + GPUS})
    sweep = Writer(tmp_path / "s", [{}]).sweep

    def order(gpus):
        return [one.host.name for one in choosing.usable(sweep, found, [Run("a", {}, {}, gpus=gpus)])]

    assert (order(1), order(2)) == (["small", "big"], ["big", "small"])
    with pytest.raises(SweeperError, match="needs 3 GPUs on one machine"):
        order(3)


@pytest.fixture
def lease(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    lease = provider.write_down(
        new_sweep(tmp_path / "s"), [survey.Survey(SshHost(name=name)) for name in "ab"], 0, 60
    )
    for name in "ab":
        leases.write(lease, "borrowed", name=name)
    return leases.write(lease, "launched", head="a", link="10.0.0.1:9")


JOINED = {"leased": 1, "joined": 1, "copied": 0, "requests": 0}


@pytest.mark.parametrize(
    ("head", "other", "alive"),
    [
        ({"leased": 1}, None, True),
        (None, JOINED | {"head": 1}, True),  # only this computer cannot reach it
        (None, None, None),  # this computer may be offline
        (None, {"leased": 1, "copied": 0, "requests": 0}, None),  # that host never could reach it
        (None, JOINED, False),
        ({}, None, False),  # its files are gone
    ],
)
def test_a_head_is_dead_only_on_evidence(lease, monkeypatch, head, other, alive):
    monkeypatch.setattr(provider, "_look", lambda _, name: {"a": head, "b": other}[name])
    with pytest.raises(NoAnswer):
        provider.Hosts(gives_up=False).is_alive(lease)
    if alive is None:
        with pytest.raises(NoAnswer):
            provider.Hosts(gives_up=True).is_alive(lease)
    else:
        assert provider.Hosts(gives_up=True).is_alive(lease) is alive
    assert leases.reread(lease).lost is (alive is False)


def test_a_release_by_another_command_is_no_death_to_recover_from(lease, monkeypatch):
    monkeypatch.setattr(provider, "_look", lambda *_: {})
    leases.write(lease, "cancelled")
    assert not provider.Hosts(gives_up=True).is_alive(lease) and not leases.reread(lease).lost


def test_hosts_are_not_among_those_that_bill(lease):
    Work(lease.folder, lease.id).start("a")
    assert leases.unsettled(lease.folder) == [lease] and leases.open_of_user() == []
    assert Results(lease.folder).running and Results(lease.folder).leases == []


def test_another_computers_hosts_are_never_contacted(lease, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "elsewhere"))
    with pytest.raises(Unfinished, match="from another computer"):
        release(lease, None, ReleaseReason.OVERDUE)
    assert release(lease, None, ReleaseReason.DISCARDED).released


def test_a_host_copies_the_folder_only_with_the_token(tmp_path):
    work, copy = Work(new_sweep(tmp_path / "head"), "sweeper-1"), Folder(tmp_path / "copy")
    work.start("a")
    work.save("a", 1)
    leases.report(work.folder, "sweeper-1", "waiting", why="")
    server = link.LinkServer("127.0.0.1", b"right", work.folder, "sweeper-1")
    server.ray = "127.0.0.1:1"
    with pytest.raises(link.BROKEN):
        link.LinkClient(server.address, b"wrong", "b").copy(copy, "sweeper-1")
    assert not copy.path.exists()
    client = link.LinkClient(server.address, b"right", "b")
    assert client.ask(None) == link.Answer(server.ray, True, "127.0.0.1") and server.joined == []
    assert client.ask(server.ray) and server.joined == ["b"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(link, "ROUND_S", 0)
        client.copy(copy, "sweeper-1")
    assert [Path(path).name for path in copy.path.rglob("*.ckpt")] == ["1.ckpt"]
