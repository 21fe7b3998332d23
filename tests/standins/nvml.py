"""Builds the stand-in NVML library, and lets a process claim memory on its cards."""

import fcntl
import os
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
A100 = ("NVIDIA A100-SXM4-40GB", 40, (8, 0))


def build(folder, cards=(A100, A100), cuda=13000, driver="580.65", in_container=False, seen_at=None):
    """Returns the variables that make a process see these cards: (name, GiB, compute capability) each.

    `seen_at` is the folder's path for those who load the library, if it is another.
    """
    folder.mkdir(parents=True, exist_ok=True)
    state = seen_at or folder
    library = folder / "libnvidia-ml.so.1"
    subprocess.run(
        ["cc", "-shared", "-fPIC", f'-DSTATE="{state}"', "-o", library, HERE / "nvml.c"], check=True
    )
    lines = [f"{int(gib * 1024)} {major} {minor} {name}\n" for name, gib, (major, minor) in cards]
    (folder / "cards").write_text("".join(lines))
    (folder / "driver").write_text(f"{cuda} {int(in_container)} {driver}\n")
    (folder / "claims").touch()
    return {"LD_LIBRARY_PATH": str(state), "STANDIN_NVML": str(state)}


def claim(gib, card=None, state=None):
    """Hold memory until this process ends, or fail as torch does when there is not enough."""
    state = Path(state or os.environ["STANDIN_NVML"])
    if card is None:
        card = int(os.environ["CUDA_VISIBLE_DEVICES"].removeprefix("GPU-").split(",")[0].split("-")[0])
    total = int((state / "cards").read_text().splitlines()[card].split()[0]) << 20
    with open(state / "claims", "a+") as claims:
        fcntl.flock(claims, fcntl.LOCK_EX)
        claims.seek(0)
        held = [tuple(map(int, line.split())) for line in claims]
        used = sum(size for index, pid, size in held if index == card and Path(f"/proc/{pid}").exists())
        if used + gib * 2**30 > total:
            raise RuntimeError(f"CUDA out of memory. Tried to allocate {gib:.2f} GiB.")
        claims.write(f"{card} {os.getpid()} {int(gib * 2**30)}\n")
