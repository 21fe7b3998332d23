"""`sweeper doctor`, against stand-ins for the driver, W&B and Vast."""

import shutil
from importlib import metadata
from types import SimpleNamespace

import pynvml
import pytest

from sweeper.app import doctor
from sweeper.engine.support import TorchBuild
from sweeper.store import leases
from tests.cloud.folder_provider import new_sweep, ordered
from tests.cloud.markets import sign_up
from tests.standins import nvml
from tests.standins.cloud import vast_api
from tests.standins.cloud.web import on_loopback
from tests.standins.wandb_server import WandbServer


@pytest.fixture
def wandb(monkeypatch):
    with WandbServer() as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture
def vast(tmp_path, monkeypatch):
    with on_loopback(vast_api.VastApi().answer, tmp_path / "api.log") as url:
        monkeypatch.setenv("VAST_URL", url)
        yield


def test_every_fault_comes_with_the_command_that_mends_it(vast, project, tmp_path):
    project.env |= nvml.build(tmp_path / "nvml", [nvml.A100], cuda=11080, driver="520.61")
    project.env["PATH"] = str(tmp_path / "empty")
    sign_up("vast", "a-revoked-key")
    ordered(new_sweep(project.folder.path))
    leases.write(leases.get("sweeper-1"), "cancelled")
    output = project.sweeper("doctor", status=2)
    lines = output.splitlines()
    fixes = {
        line.split()[1]: lines[at + 1].strip() for at, line in enumerate(lines) if line.startswith("fault")
    }
    assert list(fixes) == ["torch", "ssh", "rsync", "Vast", "Leases"] and lines[-1] == "5 faults."
    assert "pip install --force-reinstall torch" in fixes["torch"] and fixes["torch"].endswith("cu118")
    assert fixes["rsync"].endswith("install rsync")
    assert (fixes["Vast"], fixes["Leases"]) == ("uvx vastai set api-key KEY", "sweeper down s")
    assert "Vast answered 401" in output and "a-revoked-key" not in output


def test_a_cloud_that_takes_the_key_is_well(vast):
    sign_up("vast", vast_api.KEY)
    assert doctor.check_cloud("vast").level == "ok"


def test_wandb_is_asked_about_the_key(wandb, monkeypatch):
    assert doctor.check_wandb().level == "ok"
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    assert doctor.check_wandb().fix == "unset WANDB_API_KEY; wandb login --relogin"
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    assert doctor.check_wandb().fix == "export WANDB_MODE=offline"
    monkeypatch.delenv("WANDB_API_KEY")
    assert (doctor.check_wandb().level, doctor.check_wandb().fix) == ("note", "wandb login")


@pytest.mark.parametrize(
    ("capability", "driver_cuda", "wheel"),
    [((8, 0), 13000, None), ((8, 0), 12040, "cu126"), ((7, 0), 13000, "cu126"), ((12, 0), 12080, "cu128")],
)
def test_the_torch_to_install_suits_the_card_and_the_driver(monkeypatch, capability, driver_cuda, wheel):
    card = SimpleNamespace(id="0", name="X", driver="1", capability=capability, driver_cuda=driver_cuda)
    monkeypatch.setattr(doctor.hardware, "visible_gpus", lambda: ["0"])
    monkeypatch.setattr(doctor.hardware, "Device", lambda _: card)
    [found] = doctor.check_gpus(TorchBuild("2.14.1", "13.0", "sm_75 sm_80 sm_120"))
    assert (found.level, found.fix.rpartition("/")[2]) == (("fault", wheel) if wheel else ("ok", ""))


def test_a_broken_driver_is_one_finding_and_does_not_end_the_examination(monkeypatch):
    def mismatch():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(pynvml, "nvmlInit", mismatch)
    [found] = doctor.check_gpus(TorchBuild("2.14.1", "13.0", "sm_80"))
    assert (found.level, found.fix) == ("fault", "nvidia-smi") and "version mismatch" in found.text


def test_a_package_that_is_missing_or_too_old_is_named(monkeypatch):
    assert next(doctor.check_python()).level == "ok"
    monkeypatch.setattr(metadata, "requires", lambda _: ["pytest>=999", "not-there", "other; extra == 'aws'"])
    assert next(doctor.check_python()).fix.endswith(" pip install 'pytest>=999' not-there")


@pytest.mark.parametrize(("free_gib", "level"), [(1, "fault"), (50, "ok")])
def test_a_disk_that_is_nearly_full_is_a_fault(monkeypatch, free_gib, level):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free_gib << 30))
    assert {found.level for found in doctor.check_disks()} == {level}


def test_an_open_lease_is_a_fault_only_when_it_stands_idle(tmp_path):
    assert [found.level for found in doctor.check_leases()] == ["ok"]
    lease = leases.write(ordered(folder := new_sweep(tmp_path / "s")), "launched")
    assert [(one.level, one.fix) for one in doctor.check_leases()] == [
        ("note", f"sweeper down {folder.name}")
    ]
    leases.report(folder, lease.id, "waiting", why="its results are to be pulled")
    assert [(one.level, one.fix) for one in doctor.check_leases()] == [
        ("fault", f"sweeper pull {folder.name}")
    ]
