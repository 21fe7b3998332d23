"""The one rule for what may leave a project. All keys here are made up."""

import os
import stat

import pytest

from sweeper.project import scan
from sweeper.store.folder import Folder
from sweeper.store.key_contents import in_text
from tests.leaving.projects import HEX, git, sent_files, write

RANDOM = "q7Rk2LmZ9xW4" + "vB8nT3cY6hJ1" + "dF5gS0aPeUoI"


def leaving(root):
    found = set(map(str, sent_files(root)))
    everything = [str(path.relative_to(root)) for path in root.rglob("*")]
    assert set(scan.allowed(root, [*everything, "../.gitignore", __file__, "missing/a.py"])) == found
    return {name for name in found if not name.endswith("ignore")}


def test_all_that_git_ignores_stays_and_what_it_tracks_goes(root, tmp_path):
    git(root.parent, "init", "-q")
    write(
        root, "train.py above.py excluded.py global.py lib/tracked.py lib/built.py sky.py asked.py new/a.py"
    )
    write(root, {"../.gitignore": "above.py\nlib/\nasked.py", "../.git/info/exclude": "excluded.py"})
    write(root, {".skyignore": "sky.py\n!asked.py", "new/.gitignore": "!sky.py", "new/sky.py": ""})
    write(tmp_path, {"config/git/ignore": "global.py"})
    git(root, "add", "-f", "lib/tracked.py", "sky.py")
    (root / "link.py").symlink_to("above.py")
    assert leaving(root) == {"train.py", "lib/tracked.py", "asked.py", "new/a.py"}


def test_without_git_its_files_are_read(root, monkeypatch):
    git(root.parent, "init", "-q")
    write(root, "train.py above.py excluded.py own.py")
    write(
        root,
        {"../.gitignore": "/project/above.py", "../.git/info/exclude": "excluded.py", ".gitignore": "own.py"},
    )
    monkeypatch.setenv("PATH", "")
    assert leaving(root) == {"train.py"}


@pytest.mark.parametrize("pattern", ["*", "project/", "project/*"])
@pytest.mark.parametrize("tracked", [[], ["README"]])
def test_a_project_that_an_outer_repository_ignores_goes_by_its_own_rules(root, pattern, tracked):
    git(root.parent, "init", "-q")
    write(root, {"../.gitignore": pattern, ".gitignore": "data/", "train.py": "", "README": "", "data/x": ""})
    for name in tracked:
        git(root, "add", "-f", name)
    assert leaving(root) == {"train.py", "README"}


def test_submodules_and_nested_repositories_are_part_of_the_project(root):
    git(root, "init", "-q")
    for name in ("module", "nested", "ignored"):
        write(root / name, {"a.py": "", "b.py": ""})
        git(root / name, "init", "-q")
        write(root / name, {".git/info/exclude": "b.py"})
        git(root / name, "add", "a.py")
        git(root / name, "commit", "-qm", "one")
    write(root, {".gitignore": "ignored/"})
    git(root, "add", "module")
    assert leaving(root) == {"module/a.py", "nested/a.py"}


@pytest.mark.parametrize("in_git", [False, True])
def test_a_folder_that_skyignore_asks_for_keeps_its_own_ignores(root, in_git):
    if in_git:
        git(root, "init", "-q")
    write(
        root,
        {
            ".gitignore": "data/",
            ".skyignore": "!data/",
            "data/.gitignore": "raw",
            "data/a": "",
            "data/raw": "",
        },
    )
    assert leaving(root) == {"data/a"}


def test_a_name_that_is_no_text_comes_through_git(root):
    git(root, "init", "-q")
    write(root, {(name := os.fsdecode(b"caf\xe9\r.py")): ""})
    assert leaving(root) == {name}


def test_files_more_private_than_the_rest_are_held_back(root):
    write(
        root, "a.py b.py c.yaml d.sh mine.py ours.py vault/x.py " + " ".join(f"data/{i}" for i in range(20))
    )
    for path in (root / "mine.py", *root.glob("data/*")):
        path.chmod(0o600)
    (root / "ours.py").chmod(0o640)
    (root / "vault").chmod(0o700)
    (root / "link.py").symlink_to("mine.py")
    assert leaving(root) == {"a.py", "b.py", "c.yaml", "d.sh"}
    assert scan.source_files(root) == ["a.py", "b.py", "d.sh"]


@pytest.mark.parametrize("umask", [0o077, 0o027, 0o007])
def test_a_strict_umask_singles_nothing_out(root, umask):
    write(root, "README")
    os.umask(umask)
    write(root, "a.py conf/b.yaml")
    assert leaving(root) == {"README", "a.py", "conf/b.yaml"}


def test_key_files_are_known_by_name(root):
    keys = "secrets.yaml conf/Secrets.toml token.json hf_token.txt .env.sh .aws/login.sh api_key.txt .hf_token a.pem"
    others = (
        "token.py tokens.txt tokenizer.json special_tokens_map.json keys.py credentials.py env/cartpole.py"
    )
    write(root, f"{keys} {others}")
    assert leaving(root) == set(others.split())


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", f"-----BEGIN OPENSSH PRIVATE KEY-----\n{RANDOM * 2}\n"),
        ("a.json", f'{{"k": "-----BEGIN PRIVATE KEY-----\\n{RANDOM * 2}"}}'),
        ("a.py", f"login('hf_{RANDOM[:34]}')"),
        ("a.md", f"use ghp_{RANDOM}"),
        ("a.py", f"Client('sk-proj-{RANDOM}')"),
        ("a.csv", f"me,AKIA{RANDOM[:16].upper()},x"),
        ("a.py", f'wandb.login(key="{HEX}")'),
        ("a.py", f'os.environ["WANDB_API_KEY"] = "{HEX}"'),
        ("a.py", f'os.environ.setdefault("WANDB_API_KEY", "{HEX}")'),
        ("a.py", f'parser.add_argument("--api-key", type=str, default="{HEX}")'),
        ("a.py", f'API_TOKEN: str = (\n    "{RANDOM}"\n)'),
        ("a.py", f'OPENAI_KEY = "{HEX}"'),
        ("a.ipynb", f'"source": ["api_key = \\"{HEX}\\"\\n"]'),
        ("a.sh", f"export WANDB_API_KEY={HEX}\r\n"),
        ("a.sh", f"wandb login {HEX}\n"),
        ("a.sh", f"tool --token {RANDOM} go"),
        ("a.yaml", f"comet:\n  api_key: {RANDOM[:25]}  # mine"),
        ("a.yaml", "db:\n  password" + ": hunter2"),
        ("a.toml", "password" + ' = "correct-horse-battery"'),
        ("a.json", f'{{"client_secret":"{RANDOM}"}}'),
        ("a.ini", f"aws_secret_access_key = {RANDOM}/+ab"),
        ("a.txt", f"--index-url https://me:{RANDOM}@packages.test/simple"),
        ("a.yaml", "sweeper:\n  notify: ntfys:" + "//topic"),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_keys_are_known_by_content(root, name, text, encoding):
    (root / name).write_text(text, encoding)
    assert leaving(root) == set()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.py", "def f(token: str, max_tokens=4096, api_key=None, password=args.password2): ..."),
        ("a.py", 'token = os.environ["HF_TOKEN"]; api_key = ""; secret = base64_secret_12345'),
        ("a.py", 'API_KEY = "YOUR_API_KEY_GOES_HERE_123"; token = "hf_' + "x" * 34 + '"'),
        ("a.py", 'hf_hub_download_with_a_long_name(key="layer1.0.conv2.weight_12345678")'),
        ("a.py", 'BEGIN = "-----BEGIN RSA PRIVATE KEY-----"'),
        ("a.py", 'IMAGE_TOKEN = "<|reserved_special_token_250|>"; METRIC_KEY = "val/top1_accuracy_at_224"'),
        ("a.py", 'names = ["access_token", "sha256_of_the_2nd_file"]'),
        ("a.json", '{"token": 19205, "password": 286712, "secret": 3200, "eos_token": "<|endoftext|>"}'),
        ("a.json", f'{{"key": "{HEX}", "Password": "Passwort", "token": "internationalization"}}'),
        (
            "a.yaml",
            "token: ${oc.env:HF_TOKEN_2024}\napi_key: ???\npassword: null\nsecret: /run/secrets/db_2024",
        ),
        (
            "a.yaml",
            "sweeper:\n  notify: ${oc.env:NOTIFY_URL}\nname: task-12-Large-with-a-very-long-name-indeed-yes",
        ),
        ("a.sh", 'export WANDB_API_KEY=$(cat ~/key_2024_01)\nTOKEN="$HF_TOKEN_123456789"'),
        ("a.md", "postgres://user:password@localhost, or https://me:${TOKEN_12}@host"),
    ],
)
def test_what_only_speaks_of_keys_is_none(name, text):
    assert not in_text(text, name)


def test_the_value_of_a_secret_variable_is_a_key_wherever_it_stands(root, monkeypatch):
    write(root, {"a.py": "x = 'open sesame please'", "b.py": f"x = '{root}'"})
    monkeypatch.setenv("MY_API_KEY", "open sesame please")
    monkeypatch.setenv("HF_TOKEN_PATH", str(root))
    assert leaving(root) == {"b.py"}


@pytest.mark.parametrize(
    ("outer", "top", "files", "expected"),
    [
        (0o755, 0o755, 0o644, 0o775),
        (0o755, 0o700, 0o644, 0o700),
        (0o700, 0o755, 0o644, 0o700),
        (0o755, 0o755, 0o600, 0o700),
        (0o755, 0o2770, 0o660, 0o770),
    ],
)
def test_a_new_sweep_folder_is_no_more_readable_than_its_project(root, tmp_path, outer, top, files, expected):
    write(root, "train.py")
    for path, mode in ((root.parent, outer), (root, top), (root / "train.py", files)):
        path.chmod(mode)
    os.umask(0o002)
    Folder(tmp_path / "elsewhere").create(root)
    assert stat.S_IMODE((tmp_path / "elsewhere").stat().st_mode) == expected


@pytest.mark.skipif(os.geteuid() != 0, reason="needs a second group")
def test_only_the_projects_own_group_shares_the_folder(root, tmp_path):
    write(root, "train.py")
    os.chown(root, -1, 4242)
    root.chmod(0o2770)
    os.umask(0o002)
    for path, expected in ((root / "sweeps/s", 0o070), (tmp_path / "elsewhere", 0)):
        Folder(path).create(root)
        assert path.stat().st_mode & 0o070 == expected
