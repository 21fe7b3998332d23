"""The inner parts of SkyPilot that sweeper leans on. When one moves, it fails here and not on a rented machine."""

import inspect
import os
import re
import time
from types import SimpleNamespace

import pytest

from sweeper.backends.cloud.providers import direct, skypilot
from sweeper.backends.cloud.providers.skypilot.cluster_record import Cluster
from sweeper.backends.remote import node_paths
from sweeper.backends.remote.connection import Remote, Unreachable
from sweeper.settings.cloud import CLOUDS
from sweeper.store import leases
from tests.cloud.folder_provider import new_sweep, ordered

pytestmark = pytest.mark.filterwarnings("ignore:The ``declarative_base")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(os, "environ", dict(os.environ))
    return new_sweep(tmp_path / "s")


def test_the_variables_that_give_us_a_server_of_our_own(folder):
    from sky.server import plugins
    from sky.skylet import constants

    assert {
        constants.SKY_RUNTIME_DIR_ENV_VAR_KEY,
        constants.SKY_API_SERVER_LOCAL_PORT_ENV_VAR,
        constants.SKY_API_SERVER_URL_ENV_VAR,
        plugins._PLUGINS_CONFIG_ENV_VAR,
    } <= skypilot.environment().keys()


def test_the_calls_of_a_launch():
    from sky.client import sdk
    from sky.utils.cluster_utils import SSHConfigHelper

    inspect.signature(sdk.check).bind(("lambda",), False)
    inspect.signature(sdk.launch).bind("task", cluster_name="", _extra_launch_context={})
    inspect.signature(sdk.status).bind([], _include_credentials=True)
    inspect.signature(sdk.api_cancel).bind([], silent=True)
    assert {"ssh_conf_path", "ssh_cluster_path", "ssh_cluster_key_path"} <= vars(SSHConfigHelper).keys()
    assert list(inspect.signature(SSHConfigHelper.add_cluster).parameters)[:7] == [
        *("cluster_name", "cluster_name_on_cloud", "ips", "auth_config", "ports", "docker_user", "ssh_user")
    ]


@pytest.mark.parametrize("cloud", direct.APIS)
def test_a_machine_that_we_rent_has_the_name_and_the_image_that_skypilot_would_give_it(folder, cloud):
    from sky.utils import common_utils, registry

    kind, name = registry.CLOUD_REGISTRY.from_str(cloud), common_utils.make_cluster_name_on_cloud
    assert name("sweeper-01234567", kind.max_cluster_name_length()) == name("sweeper-01234567", None)
    assert cloud == "lambda" or repr(skypilot.IMAGES[cloud]) in inspect.getsource(type(kind))


def test_what_the_scripts_expect_of_a_machine():
    from sky.backends import backend_utils, cloud_vm_ray_backend
    from sky.skylet import constants
    from sky.utils import cluster_utils

    assert constants.SKY_REMOTE_PYTHON_ENV_NAME == "skypilot-runtime"
    assert constants.SKY_UV_INSTALL_DIR.strip('"') == "$HOME/.local/bin"
    assert backend_utils.SKY_REMOTE_PATH == "~/.sky/wheels"
    assert cluster_utils.SKY_CLUSTER_YAML_REMOTE_PATH.startswith("~/.sky/")
    assert cluster_utils.get_provider_name({"provider": {"module": "sky.provision.lambda"}}) == "lambda"
    assert (constants.SKYPILOT_NODE_RANK, constants.SKYPILOT_NODE_IPS) == (
        "SKYPILOT_NODE_RANK",
        "SKYPILOT_NODE_IPS",
    )
    assert "SKYPILOT_SETUP_NODE_RANK" in inspect.getsource(cloud_vm_ray_backend)


@pytest.mark.parametrize("name", CLOUDS)
def test_every_cloud_can_release_itself_by_the_calls_that_the_watchdog_makes(name):
    from sky import clouds, provision
    from sky.utils import registry

    cloud = registry.CLOUD_REGISTRY.from_str(name)
    assert cloud.PROVISIONER_VERSION >= clouds.ProvisionerVersion.RAY_PROVISIONER_SKYPILOT_TERMINATOR
    module = getattr(provision, "lambda_cloud" if name == "lambda" else name)
    inspect.signature(module.terminate_instances).bind("name", {}, worker_only=True)
    inspect.signature(module.query_instances).bind("lease", "name", {}, non_terminated_only=False)
    inspect.signature(module.run_instances).bind("region", "lease", "name", None)


@pytest.fixture
def plugged(folder, tmp_path, monkeypatch):
    """SkyPilot as it is in our server, with a key for Lambda and one for RunPod."""
    from sky import authentication, provision
    from sky.catalog import runpod_catalog, vast_catalog
    from sky.provision import instance_setup
    from sky.server import daemons, plugins
    from sky.utils import registry

    from sweeper.backends.cloud.providers.skypilot import plugin

    for name, text in ((".lambda_cloud/lambda_keys", "api_key = k"), (".runpod/config.toml", "")):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(provision, "_registered_provisioners", {})
    monkeypatch.setattr(daemons, "INTERNAL_REQUEST_DAEMONS", list(daemons.INTERNAL_REQUEST_DAEMONS))
    inspect.signature(instance_setup.internal_file_mounts).bind("name", {}, "machines", "ssh")
    monkeypatch.setattr(instance_setup, "internal_file_mounts", instance_setup.internal_file_mounts)
    for catalog in (vast_catalog, runpod_catalog):
        monkeypatch.setattr(catalog, "_df", catalog._df)
    for cloud in direct.APIS:  # so that what the plugin replaces exists, and is put back
        kind, name = type(registry.CLOUD_REGISTRY.from_str(cloud)), f"setup_{cloud}_authentication"
        monkeypatch.setattr(kind, "_check_compute_credentials", vars(kind)["_check_compute_credentials"])
        monkeypatch.setattr(authentication, name, getattr(authentication, name))
    assert plugins.PluginContext.MAIN
    plugin.Plugin().install(SimpleNamespace(context=None))
    return provision


def test_the_plugin_sends_one_key_and_marks_the_machine(plugged, folder):
    lease = ordered(folder)
    override = plugged.get_registered_provisioner("lambda").template_override
    spec = override(
        None, None, _extra_launch_context={"lease": lease.id}, _is_launched_by_jobs_controller=False
    )
    sent = [path for path in spec.variables["credentials"] if node_paths.BASE not in path]
    assert sent == ["~/.lambda_cloud/lambda_keys"]
    with open(spec.template_path) as template:
        assert re.search(
            f"setup_commands:\n  - .*{node_paths.mark(lease.id)}.*watchdog.sh start", template.read()
        )


@pytest.mark.parametrize(
    ("cloud", "login"),
    [
        ("aws", ".aws/credentials"),
        ("gcp", ".config/gcloud/credentials.db"),
        ("azure", ".azure/msal_token_cache.json"),
        ("vast", ".config/vastai/vast_api_key"),
        ("runpod", ".runpod/config.toml"),
    ],
)
def test_a_machine_with_an_identity_of_its_own_gets_no_key_file(plugged, tmp_path, cloud, login):
    from sweeper.backends.cloud.providers.skypilot import plugin

    (tmp_path / login).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / login).write_text("[default]\n")
    assert plugin.key_files(cloud) == {}


def test_a_token_that_expires_is_no_account_on_nebius_and_is_not_sent(plugged, tmp_path):
    from sweeper.backends.cloud.providers import accounts
    from sweeper.backends.cloud.providers.skypilot import plugin

    (tmp_path / ".nebius").mkdir()
    (tmp_path / ".nebius/NEBIUS_IAM_TOKEN.txt").write_text("good for hours")
    assert not accounts.has_key("nebius")
    (tmp_path / ".nebius/credentials.json").write_text("{}")
    assert list(plugin.key_files("nebius")) == ["~/.nebius/credentials.json"]


def test_a_cancelled_lease_rents_nothing(plugged, folder):
    lease = leases.write(ordered(folder), "cancelled")
    with pytest.raises(RuntimeError, match="was cancelled"):
        plugged.run_instances("lambda", "east", lease.id, "name", None)
    assert not leases.get(lease.id).rented


def machines(folder, **record):
    from sweeper.backends.cloud.providers.skypilot.machines import SkyPilotCluster

    lease = ordered(folder, cloud="fluidstack")
    Cluster("ours", {}, head="ours", **record).save(lease.id)
    return SkyPilotCluster(lease.id)


@pytest.fixture
def fluidstack(folder, monkeypatch):
    """A cloud on which sweeper has no client of its own, as SkyPilot's calls show it."""
    from sky import provision
    from sky.utils.status_lib import ClusterStatus

    from sweeper.backends.cloud.providers.skypilot import credentials

    cloud = SimpleNamespace(up=True, hidden=0, refusal=None)

    def query(*args, **kwargs):
        cloud.hidden -= 1
        return {"ours": (ClusterStatus.UP, None)} if cloud.up and cloud.hidden < 0 else {}

    monkeypatch.setattr(provision, "query_instances", query)
    monkeypatch.setattr(
        provision, "terminate_instances", lambda *_: setattr(cloud, "up", bool(cloud.refusal))
    )
    monkeypatch.setattr(credentials, "refusal", lambda _: cloud.refusal)
    monkeypatch.setattr(direct, "LATE_S", 0)
    return cloud


def test_one_empty_listing_is_not_taken_for_gone(folder, fluidstack):
    fluidstack.hidden = 1
    assert machines(folder).alive() is True


def test_a_machine_that_is_not_listed_is_ended_all_the_same(folder, fluidstack):
    fluidstack.hidden = 99
    assert machines(folder).terminate() is False and not fluidstack.up


def test_an_empty_listing_from_a_cloud_that_refuses_the_key_confirms_nothing(folder, fluidstack):
    fluidstack.hidden, fluidstack.refusal = 99, "the key was revoked"
    with pytest.raises(SystemExit, match="revoked"):
        machines(folder).terminate()


def test_the_keys_of_a_bucket_elsewhere_are_not_used_to_ask_aws(folder):
    os.environ.update(AWS_ACCESS_KEY_ID="r2", AWS_PROFILE="lab")
    assert "AWS_ACCESS_KEY_ID" in skypilot._place()["env"]
    os.environ["AWS_ENDPOINT_URL"] = "https://r2.example"
    assert {"AWS_ACCESS_KEY_ID", "AWS_ENDPOINT_URL", "AWS_PROFILE"} & skypilot._place()["env"].keys() == {
        "AWS_PROFILE"
    }


@pytest.mark.parametrize("then", [None, "lab"])
def test_a_lease_is_looked_for_in_the_aws_profile_that_rented_it(folder, then):
    os.environ["AWS_PROFILE"] = "another"
    machines(folder, aws_profile=then)
    assert os.environ.get("AWS_PROFILE") == then


@pytest.mark.parametrize(("why", "asked"), [("insufficient-capacity", False), ("502 Bad Gateway", True)])
def test_only_a_plain_no_is_trusted_to_have_rented_nothing(folder, monkeypatch, why, asked):
    lease = leases.write(leases.write(ordered(folder), "rented"), "refused", why=why)
    monkeypatch.setattr(skypilot, "_terminate", lambda *_: True)
    found = skypilot.SkyPilot().terminate(lease)
    lease = leases.write(lease, "released", exact=found, reason="")
    assert found is asked and (lease.usd(time.time()) > 0) is asked


def test_another_lease_at_the_same_address_is_left_alone(folder, tmp_path):
    (tmp_path / node_paths.BASE).mkdir(parents=True)
    (tmp_path / node_paths.mark("new")).touch()
    (python := tmp_path / node_paths.PYTHON).parent.mkdir(parents=True)
    python.write_text("#!/bin/sh\ntouch mirrored\n")
    python.chmod(0o755)
    old, new = (Remote(["sh", "-c", 'eval "$1"'], ["host"], name) for name in ("old", "new"))
    with pytest.raises(Unreachable, match="another machine"):
        old.ask_to_stop()
    with pytest.raises(EOFError), old.mirror(ordered(folder, "old")):
        pass
    assert not (tmp_path / node_paths.STOP).exists() and not (tmp_path / "mirrored").exists()
    new.ask_to_stop()
    assert (tmp_path / node_paths.STOP).exists()
