"""What the stand-in's machines boot from. It is built once, outside the checkout, as they have no internet.

SkyPilot's runtime is installed for each cloud by SkyPilot's own commands, against the real package index, so it
has the versions that a real machine gets. sweeper's own environment is not in the image: every lease installs
that, from a folder of wheels and a warm cache.
"""

import hashlib
import json
import os
import pwd
import shutil
import subprocess
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from filelock import FileLock
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from sweeper.project import requirements

UID = 1500
CACHE = Path(pwd.getpwuid(os.getuid()).pw_dir) / ".cache" / "sweeper-standin"
_DEBIAN = {
    "sshd": ["openssh-server", "openssh-sftp-server", "libwrap0"],
    "ssh": ["openssh-client"],
    "rsync": ["rsync", "libpopt0"],
    "sudo": ["sudo"],
}
_LAPTOP_ONLY = {"skypilot", "vastai"}
_TORCH = {"torch", "torchvision"}  # gigabytes, which one scenario needs
# SkyPilot starts Python a dozen times in a launch, and the cycle collector takes a third of each `import sky`.
RARE_COLLECTIONS = "import atexit, gc; gc.set_threshold(100_000); atexit.register(gc.freeze)\n"


class Image:
    """Each part is built when it is first needed, and again when what it was made from has changed."""

    path = CACHE

    def __init__(self):
        CACHE.mkdir(parents=True, exist_ok=True)
        self._part(_tools, [_DEBIAN])
        self._part(_laptop_packages, [metadata.version("fsspec"), sys.version])
        self._part(_sky_wheel, metadata.version("skypilot"))
        self._part(_node_packages, [dependencies(), sys.version])
        self.weed = CACHE / "tools/bin/weed"
        self.laptop_packages = CACHE / "laptop-packages"  # for its import path

    def home(self, cloud):
        """Return a home folder that has SkyPilot's runtime for this cloud."""
        [wheel] = CACHE.glob("laptop/.sky/wheels/*/*.whl")
        self._part(_runtime, [wheel.parent.name, [], RARE_COLLECTIONS], cloud)
        return CACHE / f"home-{cloud}"

    def moto(self):
        self._part(_moto, [])
        return CACHE / "moto/bin/python"

    def add_torch(self):
        self._part(_node_packages, [dependencies("torch"), sys.version], "torch")

    def _part(self, build, made_from, *arguments):
        name = "-".join([build.__name__[1:], *arguments])
        mark, digest = self.path / f"{name}.done", hashlib.sha256(json.dumps(made_from).encode()).hexdigest()

        def is_built():
            with suppress(FileNotFoundError):
                return mark.read_text() == digest

        if is_built():  # a scenario need not wait while another's part is built
            return
        with FileLock(self.path / "lock"):
            if not is_built():
                print(f"Preparing the stand-in's {name} in {self.path}", flush=True)
                mark.unlink(missing_ok=True)  # a build that fails leaves the part damaged
                build(self.path, *arguments)
                mark.write_text(digest)


def dependencies(torch=False):
    """Return all that sweeper can ask a machine to install for it: what it declares, at the installed versions."""
    left_out = _LAPTOP_ONLY if torch else _LAPTOP_ONLY | _TORCH
    lines = []
    for declared in map(Requirement, metadata.requires("sweeper")):
        if not declared.marker and declared.name not in left_out:
            declared.specifier = SpecifierSet(f"=={metadata.version(declared.name).partition('+')[0]}")
            lines.append(str(declared))
    return lines


def constraints():
    """Return the versions to which sweeper holds the packages that those depend on."""
    return "\n".join(requirements.needs(CACHE / "no-project", []).constraints)


def _run(*argv, cwd=None, **env):
    """Building the image is the one part of the tests that reaches the package index."""
    proxy = os.environ.get("PROXY_BEFORE_TESTS", os.environ.get("HTTPS_PROXY", ""))
    env = os.environ | {"HTTPS_PROXY": proxy, "https_proxy": proxy} | env
    done = subprocess.run(list(map(str, argv)), cwd=cwd, env=env, capture_output=True, text=True)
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


def _laptop_packages(path):
    """Install what the manual asks for to use S3 and AWS. These need another botocore than the installed one."""
    wanted = [f"s3fs=={metadata.version('fsspec')}", "boto3", "awscli"]
    target = ["--target", _fresh(path / "laptop-packages"), "--python", sys.executable]
    _run(path / "tools/bin/uv", "pip", "install", "--no-cache", "--compile-bytecode", *target, *wanted)


def _moto(path):
    uv = [path / "tools/bin/uv", "--no-cache"]
    _run(*uv, "venv", "--clear", "--python", sys.executable, path / "moto")
    _run(*uv, "pip", "install", "--python", path / "moto/bin/python", "moto[ec2,server]>=5.2,<6")


def _sky_wheel(path):
    """Build the wheel that the laptop would build on its first launch."""
    code = "from sky.backends import wheel_utils as w; w.build_sky_wheel()"
    _run(sys.executable, "-c", code, HOME=str(_fresh(path / "laptop")))


def _runtime(path, cloud):
    from sky.skylet import constants

    home, python = _fresh(path / f"home-{cloud}"), path / "tools/bin/python3.10"
    [wheel] = path.glob("laptop/.sky/wheels/*/*.whl")
    shutil.copytree(wheel.parent, home / ".sky/wheels" / wheel.parent.name)
    (home / ".local/bin").mkdir(parents=True)
    shutil.copy(path / "tools/bin/uv", home / ".local/bin")
    commands = constants.UV_INSTALLATION_COMMANDS + constants.RAY_SKYPILOT_INSTALLATION_COMMANDS
    commands = commands.replace("{sky_wheel_hash}", wheel.parent.name).replace("{cloud}", cloud)
    commands = commands.replace("{ray_version}", constants.SKY_REMOTE_RAY_VERSION)
    env = {"PATH": f"/usr/bin:{python.parent}", "UV_CACHE_DIR": str(path / "index-cache")}
    _run("bash", "-c", commands, cwd=home, HOME=str(home), UV_VENV_RELOCATABLE="1", **env)
    for name in ("python_path", "ray_path"):  # they name this folder, and a machine writes them again
        (home / ".sky" / name).unlink()
    _lighten(home / "skypilot-runtime/lib/python3.10/site-packages")
    subprocess.run([python, "-m", "compileall", "-qq", "-j2", home / "skypilot-runtime/lib"])
    _run(python, "-m", "pip", "wheel", "-w", path / "wheels", "pip")
    _run("chown", "-hR", f"{UID}:{UID}", home)


def _lighten(packages):
    """Spare SkyPilot's runtime work that changes nothing for sweeper."""
    (packages / "rare-collections.pth").write_text(RARE_COLLECTIONS)
    # Nobody opens the pages of its Ray's dashboard, which take nine processes. The dashboard still holds its port.
    module = packages / "ray/dashboard/subprocesses/module.py"
    source = module.read_text()
    module.unlink()  # it is a hard link into uv's cache
    module.write_text(f"{source}\nSubprocessModule.__ray_dashboard_module_enable__ = False\n")


def _node_packages(path, torch=False):
    lines = dependencies(torch)
    # In two commands, because the two sets may hold different versions of one package.
    s3 = [
        f"{one.name}=={one.version}" for one in metadata.distributions(path=[str(path / "laptop-packages")])
    ]
    (path / "constraints.txt").write_text(constraints())
    for wanted in (
        ["--no-deps", "pip", "setuptools", "wheel", "packaging", *s3],
        ["-c", path / "constraints.txt", *lines],
    ):
        _run(sys.executable, "-m", "pip", "wheel", "-w", path / "wheels", *wanted)
    scratch = path / "scratch"
    shutil.rmtree(scratch, ignore_errors=True)
    _uv(path, "venv", "--seed", "--python", sys.executable, scratch)
    _uv(path, "pip", "install", "--link-mode=symlink", *lines, "s3fs", VIRTUAL_ENV=str(scratch))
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
    _run("chown", "-hR", f"{UID}:{UID}", path / "uv")


if __name__ == "__main__":  # builds everything ahead of time
    image = Image()
    for name in ("lambda", "vast", "runpod", "aws"):
        image.home(name)
    image.moto()
    image.add_torch()
