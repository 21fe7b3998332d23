"""Where things lie on a rented machine. The scripts beside this file go there before anything is installed."""

from pathlib import Path

SCRIPTS = Path(__file__).parents[1] / "node"
SCRIPT_NAMES = ("fuse.sh", "terminate.py", "setup.sh", "gpu_probe.py")

# Relative to the user's home. setup.sh and fuse.sh spell these out too.
BASE = ".sweeper/node"
PROJECT = "sky_workdir"
SWEEP = f"{BASE}/sweep"
PYTHON = f"{BASE}/env/bin/python"
LIBRARY = f"{BASE}/lib"  # the sweeper that rented it
FUSE = f"{BASE}/fuse"  # the machine releases itself at this file's modification time
STAGE = f"{BASE}/stage"
SETUP_LOG = f"{BASE}/setup.log"
STOP = f"{BASE}/stop"  # appears when the user wants the sweep saved and ended
SECRETS = f"{BASE}/secrets.json"
KEYS = f"{BASE}/keys"  # a file for each variable that names one
RAY_TOKEN = f"{BASE}/ray-token"
BALLAST = f"{BASE}/ballast"  # deleted when the controller is over, so that a full disk has room to save


def mark(lease_id: str) -> str:
    """Only this lease's machines have it. A provider gives a released machine's address to the next one."""
    return f"{BASE}/is-{lease_id}"
