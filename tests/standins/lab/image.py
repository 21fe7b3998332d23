"""What the lab's hosts get in place of the internet: uv, and a uv cache with all that sweeper installs but torch."""

import shutil
import subprocess
import sys
from importlib import metadata

from uv import find_uv_bin

from tests.standins.cloud import image
from tests.standins.cloud.image import UID, _fresh, _run, constraints, dependencies

CACHE = image.CACHE / "lab"
# A sweep on the hosts imports none of this, and it is most of the source.
_UNUSED = r"/(tests?|rllib|data|tune|train|serve|llm|graph_objs|validators|scipy|sklearn|tensorboard|pip|\w+\.data)/"


class Image(image.Image):
    path = CACHE

    def __init__(self):
        CACHE.mkdir(parents=True, exist_ok=True)
        self._part(_packages, [dependencies(), constraints(), sys.version])


def _packages(path):
    for name in ("layer/usr", "layer/etc", "layer/var", "tools/bin", "wheels", "uv"):
        _fresh(path / name)
    uv, scratch = shutil.copy(find_uv_bin(), path / "tools/bin"), path / "scratch"
    _run(sys.executable, "-m", "pip", "download", "-d", path / "wheels", f"uv=={metadata.version('uv')}")
    (path / "constraints.txt").write_text(constraints())
    env = {"UV_CACHE_DIR": str(path / "uv"), "UV_LINK_MODE": "symlink", "VIRTUAL_ENV": str(scratch)}
    _run(uv, "venv", "--clear", "--seed", "--python", sys.executable, scratch, cwd="/", **env)
    _run(uv, "pip", "install", "-c", path / "constraints.txt", *dependencies(), cwd="/", **env)
    shutil.rmtree(scratch)
    # Bytecode in the cache is linked along with the source, so that no host has to compile it again.
    subprocess.run(
        [sys.executable, "-m", "compileall", "-qq", "-j2", "-x", _UNUSED, *path.glob("uv/archive-*")]
    )
    _run("chown", "-hR", f"{UID}:{UID}", path / "uv")


if __name__ == "__main__":  # builds it ahead of time
    Image()
