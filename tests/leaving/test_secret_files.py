"""Held-back files that the runs need go to another machine as secrets, and stay there. All keys are made up."""

import os
import stat
import subprocess
import tarfile
from pathlib import Path

import pytest
import yaml

from sweeper.backends.cloud import checks
from sweeper.backends.remote import node_paths, payload
from sweeper.backends.ssh.connection import SCRIPT
from sweeper.config import load_sweep
from sweeper.engine.ray import transfer
from sweeper.project import scan
from sweeper.project.selection import notes_for_cluster, select
from sweeper.store.folder import Folder
from sweeper.sync import stray_files
from tests.leaving.projects import HEX, git, write

KEY = f'api_key = "{HEX}"\n'


@pytest.fixture
def project(root, monkeypatch):
    monkeypatch.chdir(root)
    write(root, {"job.py": "def main(cfg): pass\n", "README": "", "LICENSE": ""})
    return root


def sweep(values=None, **settings):
    settings = (settings or {"entry": "job:main"}) | {"cloud": {"budget_usd": 5, "results": "laptop"}}
    Path("s.yaml").write_text(yaml.safe_dump({**(values or {}), "sweeper": settings}))
    return load_sweep("s.yaml", [])


def names(paths):
    return set(map(str, paths))


def test_what_the_code_imports_or_names_is_needed_and_nothing_else(project):
    code = '''
"""See unused.py."""
from pathlib import Path
def main(cfg):
    import dotenv, pkg.mine  # not deploy.sh
    print("unused scripts, see README")
    return Path(__file__).parent / "vault" / "token.json"
'''
    needed = {".env", "pkg/mine.py", "pkg/deep.py", "vault/token.json", "auth.yaml", "models/net.py"}
    unneeded = {"unused.py", "deploy.sh", "scripts/old.yaml", "secrets.yaml"}
    write(project, dict.fromkeys(needed | unneeded, KEY) | {"README": "Put keys in secrets.yaml first."})
    write(
        project,
        {
            "job.py": code,
            "pkg/mine.py": f"from . import deep\n{KEY}",
            "deploy.sh": f"cat secrets.yaml\n{KEY}",
        },
    )
    chosen = select(sweep({"auth": "auth.yaml", "model": {"_target_": "models.net.Net"}}))
    assert (names(chosen.secrets), names(chosen.held_back)) == (needed, unneeded)
    assert names(chosen.files) == {"job.py", "s.yaml", "README", "LICENSE"}
    assert "deploy.sh, scripts/old.yaml, secrets.yaml, unused.py" in chosen.notes[0]


def test_what_a_script_sources_is_needed(project):
    script = 'source "$(dirname "$0")/login.sh"\n. $HERE/../secrets.sh\n# . old.sh\npython bin/go.py --auth=token.json'
    write(project, {"bin/run.sh": script, "bin/go.py": "import beside"})
    needed = {"bin/login.sh", "secrets.sh", "bin/beside.py", "token.json"}
    write(project, dict.fromkeys([*needed, "old.sh"], KEY))
    assert names(select(sweep(command=["bash", "bin/run.sh"])).secrets) == needed


def test_a_named_folder_goes_whole_but_for_its_key_files(project):
    write(project, "weights/model.safetensors weights/kaggle.json other/model.safetensors")
    for path in project.glob("*/*.safetensors"):
        path.chmod(0o600)
    assert names(select(sweep({"model": "weights"})).secrets) == {"weights/model.safetensors"}


def test_a_key_file_that_git_ignores_goes_but_ignored_data_and_skyignored_files_stay(project):
    git(project, "init", "-q")
    write(
        project,
        {".gitignore": ".env\nprivate/\n*.csv", ".skyignore": "secrets.yaml", "private/auth.yaml": KEY},
    )
    write(project, ".env secrets.yaml patients.csv private/plain.yaml")
    (project / "patients.csv").chmod(0o600)
    (project / "link.env").symlink_to("secrets.yaml")
    used = [".env", "secrets.yaml", "link.env", "patients.csv", "private/auth.yaml", "private/plain.yaml"]
    chosen = select(sweep({"used": used}))
    assert (names(chosen.secrets), chosen.held_back) == ({".env", "private/auth.yaml"}, [])


def test_the_value_of_a_variable_that_the_config_reads_holds_a_file_back(project, monkeypatch):
    monkeypatch.setenv("DB_PASS", "open sesame")
    write(project, {"notes.txt": "say open sesame"})
    assert names(select(sweep({"login": "${oc.env:DB_PASS}"})).held_back) == {"notes.txt"}


@pytest.fixture
def with_secrets(project):
    git(project, "init", "-q")
    write(
        project, {"job.py": "import mine\ndef main(cfg): pass\n", "mine.py": "pin = 1234", "token.json": "{}"}
    )
    write(project, {"secrets.yaml": "", ".gitignore": "lib/", "lib/tracked.py": ""})
    git(project, "add", "-f", "lib/tracked.py")
    (project / "mine.py").chmod(0o600)
    return sweep({"auth": "token.json"})


def test_a_machine_gets_them_apart_from_the_project_and_never_sends_them_back(with_secrets, tmp_path):
    upload, _ = checks.check(with_secrets)
    assert upload.credentials == ["mine.py", "token.json"]
    assert [text.rpartition(": ")[2] for text in upload.warnings] == ["secrets.yaml."]
    archive, home = tmp_path / "project.tar", tmp_path / "machine"
    payload.pack_sweep(archive, with_secrets.root, upload.files, None, upload.needs, "", {})
    with tarfile.open(archive) as tar:
        assert not {"sky_workdir/mine.py", "sky_workdir/token.json"} & set(tar.getnames())
    payload.add_secret_files(archive, with_secrets.root, upload.project)
    home.mkdir()
    subprocess.run(["tar", "-xf", archive, "-C", home], check=True)
    there = home / node_paths.PROJECT
    assert [stat.S_IMODE((there / name).stat().st_mode) for name in upload.credentials] == [0o600] * 2
    assert (there / "mine.py").read_text() == "pin = 1234" and not (there / "secrets.yaml").exists()

    for path in there.rglob("*"):  # as on an SSH host
        path.chmod(path.stat().st_mode & 0o700)
    assert scan.source_files(there) == scan.source_files(with_secrets.root) == ["job.py", "lib/tracked.py"]
    write(there, "result.txt .env")
    folder = Folder(tmp_path / "sweep")
    said = stray_files.collect_here(there, 0, folder, "one", home)
    assert "as they are secret: .env, token.json, mine.py." in said
    collected = {path.name for path in folder.path.rglob("*")}
    assert "result.txt" in collected and not collected & {"mine.py", "token.json", ".env"}


def test_an_ssh_host_deletes_them_when_the_sweep_ends(with_secrets, tmp_path):
    archive, home = tmp_path / "secrets.tar", tmp_path / "host"
    tarfile.open(archive, "w").close()
    payload.add_secret_files(archive, with_secrets.root, select(with_secrets))
    write(home, f"{node_paths.mark('one')} sky_workdir/job.py")
    subprocess.run(["tar", "-xf", archive, "-C", home], check=True)
    script = SCRIPT.read_bytes()
    subprocess.run(["bash", "-s", "--", "end", tmp_path, home, "one"], input=script, check=True)
    assert [path.name for path in home.glob("sky_workdir/[!.]*")] == ["job.py"]


def test_a_cluster_gets_them_and_never_sends_them_back(with_secrets, tmp_path):
    assert "as secrets: mine.py, token.json." in notes_for_cluster(with_secrets)[0]
    disk, there, folder = transfer.RemoteDisk(), tmp_path / "machine", Folder(tmp_path / "sweep")
    disk.unpack(transfer.pack(with_secrets), there)
    assert stat.S_IMODE(os.stat(there / "token.json").st_mode) == 0o600
    assert not (there / "secrets.yaml").exists()
    before = disk.stamps(there)
    write(there, {"mine.py": "pin = 56789", "result.txt": "1"})
    transfer.collect_strays(disk, there, before, folder, "one")
    assert [path.name for path in folder.strays("one").iterdir()] == ["result.txt"]


@pytest.mark.parametrize(
    "code",
    [
        "from pkg import (\n    other,  # it's first\n    mine as theirs,\n)",
        "import os, \\\r\n    pkg.mine",
        "try: from pkg.mine import *\nfinally: pass",
        "from pkg.sub import up",
        'import_module(f"pkg.{name}")',
        'x = "a \\" # b"; system(\n    """python pkg/mine.py""")\ndef f():\n    """See theirs.py."""',
    ],
)
def test_each_way_to_reach_a_module_counts(project, code):
    write(project, {"job.py": f"{code}\ndef main(cfg): pass", "pkg/sub/up.py": "from ..mine import x"})
    write(project, {"pkg/mine.py": KEY, "theirs.py": KEY})
    assert names(select(sweep()).secrets) == {"pkg/mine.py"}
