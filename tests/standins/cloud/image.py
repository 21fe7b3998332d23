"""What the stand-in's machines boot from. Built once, outside the checkout; the machines have no internet.

The image holds SkyPilot's runtime ready-made, as some providers' images do, and a warm cache for uv.
sweeper's own environment is not in it: every lease really installs that.
"""

import hashlib
import json
import os
import pwd
import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from filelock import FileLock

from sweeper.project import requirements

UID = 1500
CACHE = Path(pwd.getpwuid(os.getuid()).pw_dir) / ".cache" / "sweeper-standin"
_DEBIAN = {
    "sshd": ["openssh-server", "openssh-sftp-server", "libwrap0"],
    "ssh": ["openssh-client"],
    "rsync": ["rsync", "libpopt0"],
    "sudo": ["sudo"],
}
# The clouds whose SkyPilot extras a machine can install, and the optional modules that a sweep can import.
_CLOUDS = "lambda,vast"
_OPTIONAL = ["wandb", "wandb_workspaces"]


@dataclass(frozen=True)
class Image:
    path: Path

    @property
    def weed(self):
        return self.path / "tools/bin/weed"

    @property
    def s3fs(self):
        """For the laptop's import path: s3fs needs an older botocore than the one that is installed."""
        return self.path / "s3fs"


def prepared():
    """Each part is rebuilt only when what it was made from has changed."""
    CACHE.mkdir(parents=True, exist_ok=True)
    image = Image(CACHE)
    sky = metadata.distribution("skypilot")
    node = requirements.needs(CACHE / "no-project", _OPTIONAL)
    with FileLock(CACHE / "lock"):
        for build, made_from in (
            (_tools, [_DEBIAN]),
            (_s3fs, [metadata.version("fsspec"), sys.version]),
            (_runtime, [sky.version, os.stat(sky.locate_file("sky/__init__.py")).st_mtime, _CLOUDS]),
            (_node_packages, [node.lines, sys.version]),
        ):
            mark = CACHE / f"{build.__name__}.done"
            digest = hashlib.sha256(json.dumps(made_from).encode()).hexdigest()
            if not mark.exists() or mark.read_text() != digest:
                print(
                    f"Preparing the stand-in's {build.__name__[1:].replace('_', ' ')} in {CACHE}", flush=True
                )
                build(CACHE)
                for owned in (*CACHE.glob("home"), *CACHE.glob("uv")):
                    _run("chown", "-hR", f"{UID}:{UID}", owned)
                mark.write_text(digest)
    return image


def _run(*argv, cwd=None, **env):
    done = subprocess.run(list(map(str, argv)), cwd=cwd, env=os.environ | env, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(map(str, argv))} failed:\n{done.stdout[-2000:]}{done.stderr[-4000:]}")
    return done.stdout


def _uv(path, *argv, **env):
    offline = {"UV_OFFLINE": "1", "UV_FIND_LINKS": str(path / "wheels"), "UV_CACHE_DIR": str(path / "uv")}
    return _run(path / "tools/bin/uv", *argv, cwd="/", **offline, **env)


def _fresh(path):
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir(parents=True)
    return path


def _tools(path):
    if not shutil.which("micromamba"):
        raise RuntimeError("The stand-in cloud needs micromamba, for Python 3.10, uv and SeaweedFS.")
    shutil.rmtree(path / "tools", ignore_errors=True)
    packages = ("python=3.10", "pip", "uv", "seaweedfs")
    _run("micromamba", "create", "-qy", "-p", path / "tools", "-c", "conda-forge", *packages)
    layer, debs = _fresh(path / "layer"), _fresh(path / "debs")
    for name in ("usr", "etc", "var"):
        (layer / name).mkdir()
    (path / "wheels").mkdir(exist_ok=True)
    missing = [name for program, names in _DEBIAN.items() if not shutil.which(program) for name in names]
    if missing:
        _run("apt-get", "update")
        _run("apt-get", "download", *missing, cwd=debs)
    for deb in debs.iterdir():
        _run("dpkg", "-x", deb, layer)


def _s3fs(path):
    wanted = f"s3fs=={metadata.version('fsspec')}"
    _run(sys.executable, "-m", "pip", "install", "--target", _fresh(path / "s3fs"), wanted)


def _runtime(path):
    """As SkyPilot's own set-up leaves it, with the wheel that the laptop would build on its first launch."""
    from sky.skylet.constants import SKY_REMOTE_RAY_VERSION

    laptop, home, python = _fresh(path / "laptop"), _fresh(path / "home"), path / "tools/bin/python3.10"
    _run(
        sys.executable,
        "-c",
        "from sky.backends import wheel_utils as w; w.build_sky_wheel()",
        HOME=str(laptop),
    )
    [wheel] = laptop.glob(".sky/wheels/*/*.whl")
    wanted = [f"{wheel}[{_CLOUDS},remote]", f"ray[default]=={SKY_REMOTE_RAY_VERSION}", "setuptools<70", "pip"]
    _run(python, "-m", "pip", "wheel", "-w", path / "wheels", *wanted, "wheel")
    for built in path.glob("wheels/skypilot-*"):
        built.unlink()
    runtime = home / "skypilot-runtime"
    _uv(path, "venv", "--relocatable", "--python", python, runtime)
    _uv(path, "pip", "install", "--link-mode=copy", "--compile-bytecode", *wanted, VIRTUAL_ENV=str(runtime))
    (home / ".sky/wheels").mkdir(parents=True)
    (home / ".sky/wheels/current_sky_wheel_hash").write_text(wheel.parent.name + "\n")
    (home / ".local/bin").mkdir(parents=True)
    shutil.copy(path / "tools/bin/uv", home / ".local/bin")


def _node_packages(path):
    needs = requirements.needs(path / "no-project", _OPTIONAL)
    # In two commands, because the two sets may hold different versions of one package.
    s3 = [f"{one.name}=={one.version}" for one in metadata.distributions(path=[str(path / "s3fs")])]
    (path / "constraints.txt").write_text("\n".join(needs.constraints))
    for wanted in (["--no-deps", *s3], ["-c", path / "constraints.txt", *needs.lines]):
        _run(sys.executable, "-m", "pip", "wheel", "-w", path / "wheels", *wanted)
    scratch = path / "scratch"
    shutil.rmtree(scratch, ignore_errors=True)
    _uv(path, "venv", "--seed", "--python", sys.executable, scratch)
    _uv(path, "pip", "install", "--link-mode=symlink", *needs.lines, "s3fs", VIRTUAL_ENV=str(scratch))
    # Bytecode in the cache is linked along with the source, so that no machine has to compile it again.
    used = {
        link.resolve().relative_to(path / "uv").parts[:2]
        for link in scratch.rglob("*.py")
        if link.is_symlink()
    }
    subprocess.run(
        [
            sys.executable,
            "-m",
            "compileall",
            "-qq",
            "-j2",
            r"-x\.data/",  # uv refuses a wheel that has a __pycache__ among its scripts
            *(str(path.joinpath("uv", *parts)) for parts in used),
        ]
    )
    shutil.rmtree(scratch)


if __name__ == "__main__":
    prepared()
