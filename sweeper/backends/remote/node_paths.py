"""Where things lie on a rented machine. The scripts in `SCRIPT_NAMES` go there before anything is installed."""

from pathlib import Path

SCRIPTS = Path(__file__).parents[1] / "cloud" / "machine"
SCRIPT_NAMES = ("watchdog.sh", "release.sh", "terminate.py", "setup.sh")

# Relative to the user's home. The scripts spell these out too.
BASE = ".sweeper/node"
PROJECT = "sky_workdir"
SWEEP = f"{BASE}/sweep"
PYTHON = f"{BASE}/env/bin/python"
PROJECT_ENV = f"{BASE}/project"  # with `sweeper.python`: what the runs' environment is built from, and itself
PROJECT_PYTHON = f"{PROJECT_ENV}/env/bin/python"
LIBRARY = f"{BASE}/lib"  # the sweeper that rented it
DEADLINE = f"{BASE}/deadline"  # the machine releases itself at this file's modification time
CUTOFF = f"{BASE}/cutoff"  # and at this one's, which moves only as a fleet's machine draws more money
RELEASE_NOW = f"{BASE}/release-now"  # appears when the laptop wants to see the machine release itself
PROVIDER = f"{BASE}/provider"  # the calls and the key with which it does so
OWN_KEY = f"{BASE}/own-key"  # a container's key, which is good for that container alone
PROOF = f"{BASE}/proof"  # the kind of key with which it saw itself at its provider
FOUND = f"{BASE}/found.json"  # its driver and GPUs, as probed
NOTE = f"{BASE}/note"  # how its packages differ from the laptop's
STAGE = f"{BASE}/stage"
SETUP_LOG = f"{BASE}/setup.log"
STOP = f"{BASE}/stop"  # appears when the user wants the sweep saved and ended
SECRETS = f"{BASE}/secrets.json"
KEYS = f"{BASE}/keys"  # a file for each variable that names one
RAY_TOKEN = f"{BASE}/ray-token"
BALLAST = f"{BASE}/ballast"  # deleted when the controller is over, so that a full disk has room to save

# On an SSH host, all of the above are relative to a folder of the sweep's own, and so are these.
JOB_LOCK = f"{BASE}/job.lock"  # held while its job runs
JOB_PID = f"{BASE}/job.pid"
STATE = f"{BASE}/state"  # of its job: a word, and then details
JOINED = f"{BASE}/joined"  # appears once it has joined the head's Ray
TEMP = f"{BASE}/tmp"


def mark(lease_id: str) -> str:
    """Return a file that only this lease's machines have. A provider reuses a released machine's address."""
    return f"{BASE}/is-{lease_id}"
