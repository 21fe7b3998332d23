"""What is found wrong before any money is spent, and what a machine is sent."""

import json
import re
import stat
import tarfile
import time
from importlib.metadata import version

import jinja2
import pytest
import yaml

from sweeper.backends.cloud import checks, quote, rent
from sweeper.backends.cloud.providers import accounts, skypilot
from sweeper.backends.cloud.providers.skypilot.task import TaskFile
from sweeper.backends.cloud.rental import Rental
from sweeper.backends.remote import node_paths, payload
from sweeper.config import bundle_root, load_sweep
from sweeper.errors import SweeperError
from sweeper.offers.ranking import Ranked
from sweeper.project import requirements
from sweeper.settings.cloud import CLOUDS
from sweeper.store.folder import Folder
from tests.cloud.folder_provider import new_sweep, offer, ordered


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (root := tmp_path / "project").mkdir()
    (root / "job.py").write_text("def main(cfg): pass\n")
    monkeypatch.chdir(root)
    return root


def sweep(root, values=None, **cloud):
    settings = {"entry": "job:main", "cloud": {"budget_usd": 5, "results": "laptop"} | cloud}
    (root / "s.yaml").write_text(yaml.safe_dump({**(values or {}), "sweeper": settings}))
    return load_sweep("s.yaml", [])


@pytest.mark.parametrize(
    ("cloud", "error"),
    [
        ({"results": None}, "(?s)results=s3://.*results=wandb.*results=laptop"),
        ({"results": "wandb"}, "needs a key"),
        ({"results": "file:///tmp/out"}, "on the rented machine itself"),
        ({"results": "s4://bucket"}, "not a kind of bucket"),
        ({"results": "gs://bucket"}, "pip install gcsfs"),
        ({"results": "ftp://127.0.0.1:9/out"}, r"(?s)cannot write to ftp://.*results_env \(now: none\)"),
        ({"results_env": ["NOT_SET_HERE"]}, "NOT_SET_HERE, which is not set"),
        ({"task": "mine.yaml"}, "mine.yaml: No such file"),
    ],
)
def test_refusals(root, cloud, error):
    with pytest.raises(SweeperError, match=error):
        checks.check(sweep(root, **cloud))


@pytest.mark.parametrize(
    ("results", "name", "value"),
    [
        ("s3://bucket", "AWS_SESSION_TOKEN", "for-an-hour"),
        ("gs://bucket", "GOOGLE_APPLICATION_CREDENTIALS", "login.json"),
    ],
)
def test_a_login_that_can_expire_is_refused_for_the_bucket(root, monkeypatch, results, name, value):
    (root / "login.json").write_text('{"type": "authorized_user", "refresh_token": "mine"}')
    monkeypatch.setenv(name, value)
    with pytest.raises(SweeperError, match=f"{name}.* can expire"):
        checks.check(sweep(root, results=results, results_env=[name]))


def test_the_terms_name_each_secret_and_whose_machine_may_get_it(root, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "a-secret")
    upload, _ = checks.check(sweep(root, results_env=["HF_TOKEN"]))

    def terms(*offers):
        return dict(quote.terms(upload, quote.Quote(list(offers), 5, 0, [])))

    assert (
        terms(offer(cloud="gcp")).items() >= {"Credentials": "HF_TOKEN", "Goes to": "a data centre"}.items()
    )
    community = offer(cloud="runpod", instance="1x_A10_COMMUNITY")
    assert terms(community)["Credentials"] == "HF_TOKEN"
    with_fallback = terms(offer(cloud="lambda"), community)
    assert "your Lambda key" in with_fallback["Credentials"]
    assert "or a stranger's machine on RunPod" in with_fallback["Goes to"]


def test_an_entry_that_does_not_import(root):
    (root / "job.py").write_text("import no_such_package\ndef main(cfg): pass\n")
    with pytest.raises(
        SweeperError, match=r"(?s)No module named 'no_such_package'.*job:main cannot be imported"
    ):
        checks.check(sweep(root))


def test_an_entry_that_imports_an_ignored_file(root):
    (root / "job.py").write_text("import local\ndef main(cfg): pass\n")
    (root / "local.py").touch()
    (root / ".gitignore").write_text("local.py\n")
    with pytest.raises(SweeperError, match=r"add to \.skyignore: !local\.py"):
        checks.check(sweep(root))


def test_a_secret_goes_only_if_it_is_named(root, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_0123456789abc")
    monkeypatch.setenv("OTHER_TOKEN", "not-for-the-machine")
    monkeypatch.setenv("WANDB_API_KEY", "5eed" * 10)
    values = {"token": "${oc.env:HF_TOKEN}"}
    with pytest.raises(SweeperError, match=r"reads HF_TOKEN.*results_env"):
        checks.check(sweep(root, values))
    upload, _ = checks.check(sweep(root, values, results=None, results_env=["HF_TOKEN"]))
    assert (upload.results, upload.credentials) == ("wandb", ["HF_TOKEN", "WANDB_API_KEY"])

    (key := root.parent / "google.json").write_text("the file's content")
    variables = upload.variables | {"GOOGLE_APPLICATION_CREDENTIALS": str(key)}
    archive = payload.pack_lease(ordered(new_sweep(root / "sweeps/s")), variables)
    assert stat.S_IMODE(archive.stat().st_mode) == 0o600
    with tarfile.open(archive) as tar:
        assert set(json.load(tar.extractfile(node_paths.SECRETS))) == {
            "HF_TOKEN",
            "WANDB_API_KEY",
            "WANDB_BASE_URL",
        }
        assert (
            tar.extractfile(f"{node_paths.KEYS}/GOOGLE_APPLICATION_CREDENTIALS").read()
            == b"the file's content"
        )
        assert tar.getmember(node_paths.SECRETS).mode == 0o600


def test_paths_that_the_machine_will_lack_are_named(root):
    for name in ("data/set.bin", "kept/set.bin", "../elsewhere/set.bin"):
        (root / name).parent.mkdir()
        (root / name).write_bytes(bytes(1000))
    (root / ".skyignore").write_text("data/\n")
    values = {"a": "data", "b": "kept", "c": "~/elsewhere", "d": "adam", "e": "x" * 5000, "f": ""}
    upload, _ = checks.check(sweep(root, values))
    assert [re.search(r"names (\S+),", text)[1] for text in upload.warnings] == ["data", "~/elsewhere"]
    assert (
        upload.upload_bytes
        == sum((root / name).stat().st_size for name in (".skyignore", "job.py", "s.yaml")) + 1000
    )


@pytest.mark.parametrize(
    ("budget_usd", "partial", "error"),
    [
        (None, False, "needs a cap"),
        (1, False, r"estimate is \$2.00 and may reach \$3.00, and the budget is \$1.00.*--partial"),
        (2.5, False, r"may reach \$3.00, and the budget is \$2.50.*sweeper bench.*--partial"),
        (3, False, None),
        (0.01, True, "just booting and releasing"),
        (1, True, None),
    ],
)
def test_the_estimate_against_the_budget(root, monkeypatch, budget_usd, partial, error):
    monkeypatch.setattr(accounts, "set_up_clouds", lambda: {"lambda"})
    monkeypatch.setattr(
        quote,
        "rank",
        lambda *_, **__: Ranked([offer(est_usd=2.0, est_usd_high=3.0)], set_up=frozenset(["lambda"])),
    )
    arguments = sweep(root, budget_usd=budget_usd), Folder(root / "sweeps/s"), False, partial
    if error:
        with pytest.raises(SweeperError, match=error):
            quote.quote(*arguments)
    else:
        assert len(quote.quote(*arguments).offers) == 1


def names(needs):
    return {re.split(r"[=\[ ]", line)[0] for line in needs.lines}


def test_a_machine_installs_only_what_the_sweep_uses(root):
    plain, study = (
        requirements.needs(root, ["os", "job"]),
        requirements.needs(root, ["torchvision", "sklearn", "sweeper"]),
    )
    assert f"ray[default]=={version('ray')}" in plain.lines
    assert not names(plain) & {"torch", "skypilot", "vastai", "wandb", "sweeper", "pytest"}
    assert names(study) - names(plain) == {"torchvision", "scikit-learn"}
    assert f"torch=={version('torch').partition('+')[0]}" in study.constraints
    assert not [line for line in study.constraints if re.match(r"nvidia-cu|triton|sweeper|.*\+", line)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_projects_own_requirements(root, encoding):
    listed = [
        "# a comment",
        "-r more.txt",
        "--extra-index-url https://download.pytorch.org/whl/cpu",
        "sweeper>=0.1",
        "torch==2.4.0+cpu  # pinned",
        "einops==0.8.0 \\",
        "    --hash=sha256:abc",
        "tqdm @ file:///croot/tqdm/work",
    ]
    (root / "requirements.txt").write_bytes("\r\n".join(listed).encode(encoding))
    (root / "more.txt").write_text("-r requirements.txt\nnumpy<1\n")
    needs = requirements.needs(root, ["torch"])
    assert needs.lines[-4:] == ["numpy<1", "torch==2.4.0", "einops==0.8.0", "tqdm"]
    assert not [
        line for line in (*needs.lines[:-4], *needs.constraints) if re.match("(numpy|torch|sweeper)==", line)
    ]
    assert len(needs.notes) == 2


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("run: python train.py", "remove run"),
        ("secrets: {A: b}", "results_env"),
        ("resources: {ports: 8265}", "opens no port"),
        ("resources: {accelerators: A100}", "sweeper.cloud.cards"),
        ("envs: {A: }", "envs.A has no value"),
        ("setup: [a, b]", "setup must be text"),
        ("file_mounts: {/data: nowhere}", "nowhere, which does not exist"),
        ("- a list", "not a SkyPilot task"),
        ("a: [", "not valid YAML"),
    ],
)
def test_bad_task_files(root, text, error):
    (root / "task.yaml").write_text(text)
    with pytest.raises(SweeperError, match=f"task.yaml.*{error}"):
        TaskFile.read(root / "task.yaml", root)


@pytest.mark.parametrize("name", ["gpu", "cpu"])
def test_skypilot_takes_the_bundled_tasks(root, name):
    from sky.utils import common_utils, schemas

    task = TaskFile.read(bundle_root() / f"tasks/{name}.yaml", root).for_lease(
        ordered(new_sweep(root / "s")), []
    )
    common_utils.validate_schema(task, schemas.get_task_schema())
    common_utils.validate_schema(task["resources"], schemas.get_resources_schema())
    assert task["resources"]["autostop"] == {"idle_minutes": 1, "down": True, "wait_for": "jobs"}


@pytest.mark.parametrize("cloud", CLOUDS)
def test_every_clouds_template_starts_the_watchdog_first_and_sends_no_ssh_key(cloud):
    from sweeper.backends.cloud.providers.skypilot import plugin

    text = plugin.template(cloud, "LIGHT")
    jinja2.Environment().parse(text)
    mounts = text[text.index("file_mounts: {") :].partition("\n}")[0]
    assert "credentials.items()" in mounts and "ssh_private_key" not in mounts
    assert "\nsetup_commands:\n  - LIGHT\n" in text


def test_a_key_in_a_providers_error_is_hidden():
    said = skypilot.plain("\x1b[31m400 for url: https://host/api?api_key=abc123&x=1\x1b[0m")
    assert said == "400 for url: https://host/api?api_key=<hidden>&x=1"


@pytest.mark.parametrize(
    ("cloud", "asked", "minutes"),
    [("lambda", {}, 45), ("vast", {}, 15), ("lambda", {"boot_timeout": "2m"}, 2)],
)
def test_each_cloud_has_its_own_time_to_boot_unless_the_user_sets_one(root, cloud, asked, minutes):
    upload, task = checks.check(sweep(root, budget_usd=50, **asked))
    rental = Rental(upload, task, new_sweep(root.parent / "s"), [], 50)
    lease = rent.write_down("sweeper-1", offer(cloud=cloud), 50, rental.order(root.parent / "a.tar", ""))
    assert round((lease.boot_by - time.time()) / 60) == minutes
