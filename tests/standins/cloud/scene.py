"""A whole stand-in: one cloud, a bucket, and a laptop with a small project whose right results are known.

    make test-scenarios                                          # four at once; AT_ONCE=2 makes that two
    .venv/bin/pytest -m cloud -k failover tests/cloud/scenarios  # if it fails, its disks and logs are kept
    .venv/bin/python -m tests.standins.cloud.scene               # keeps a cloud up, to try things by hand

The scenarios drive the real sweeper, SkyPilot and Ray, and each takes about two minutes of two cores and 2 GiB. The
machines are Linux namespaces with sshd, and stand-ins for the CUDA driver and NVML. The bucket is SeaweedFS, AWS is
moto, and the stand-in keeps a bill of its own. It needs root, and Debian's `curl dataset-fashion-mnist gcc iproute2
libc6-dev lsof openssh-client openssh-server openssl patch procps rsync`.

The stand-ins for Lambda, RunPod and Vast serve only what the provider documents. To check requests and replies
against the providers' OpenAPI descriptions, save those as `lambda.json`, `runpod.json` and `vast.yaml` in a folder,
and name it in `PROVIDER_SPECS`.
"""

import shlex
import signal
import tempfile
from functools import cached_property
from pathlib import Path

import yaml

from sweeper.store.folder import Folder
from sweeper.store.results import Results
from tests.cloud.markets import give_passes
from tests.project import assert_sums
from tests.standins.cloud import lambda_api, runpod_api, vast_api
from tests.standins.cloud.aws import Aws
from tests.standins.cloud.bucket import Bucket
from tests.standins.cloud.laptop import PROJECT, Laptop
from tests.standins.cloud.world import Machines, World

_APIS = {
    "lambda": (lambda_api.LambdaApi, lambda_api.HOSTS),
    "runpod": (runpod_api.RunPodApi, runpod_api.HOSTS),
    "vast": (vast_api.VastApi, vast_api.HOSTS),
}
_PASSES = ".sweeper/trials.jsonl"
TRAIN = """
import os, pathlib, socket, time
import sweeper

def main(cfg):
    state = {"total": 0}
    for step in sweeper.steps(cfg.steps, state=state):
        time.sleep(cfg.step_s / float(os.environ.get("STANDIN_SPEED", 1)))
        # A test holds a run here, for as long as it likes, by not making the file `go`.
        while cfg.x in cfg.held and step == cfg.steps // 2 and not os.path.exists("/tmp/go"):
            time.sleep(0.1)
        state["total"] += cfg.x * step
        sweeper.log(total=state["total"])
        print("step", step, "on", socket.gethostname(), flush=True)
    (sweeper.run_dir() / "answer.txt").write_text(str(state["total"]))
    pathlib.Path(f"stray-{cfg.x}.txt").write_text("outside the run's folder")
"""


class Scene:
    """Set up the APIs and the project, then use `laptop`, which boots on first use."""

    def __init__(self, path: Path, cloud="lambda"):
        self.world = World(path)
        self.world.image.home(cloud)  # now, and not while a machine is being billed
        self.files = {f"{PROJECT}/train.py": TRAIN}  # under the laptop's home
        self.env = {"AWS_PROFILE": "lab"} if cloud == "aws" else {}
        self.api = Aws(self.world) if cloud == "aws" else self._serve(cloud)
        self.has_passed_trials = True  # otherwise a first rental begins with one
        self.cloud = {"budget_usd": 1.0, "results": "laptop", "clouds": [cloud]}
        self.settings = {"entry": "train:main", "grid": {"x": [1, 2, 3]}, "cloud": self.cloud}
        self.settings |= {
            "checkpoint_every": "1s",
            "stop_grace": "10s",
            "dashboard": False,
            "wandb": {"mode": "disabled"},
        }
        self.settings["resources"] = {"gpus": 1, "per_gpu": 3}
        self.config = {"x": 0, "steps": 10, "step_s": 0.1, "held": [], "sweeper": self.settings}

    def _serve(self, cloud):
        api, hosts = _APIS[cloud][0](), _APIS[cloud][1]
        Machines(self.world, cloud, api)
        for host in hosts:
            self.world.serve(host, api.answer)
        return api

    def add_cloud(self, cloud):
        """Open an account on another cloud, and return its API."""
        self.world.image.home(cloud)
        api = self._serve(cloud)
        self.files |= api.files()
        self.cloud["clouds"].append(cloud)
        return api

    @cached_property
    def bucket(self):
        bucket = Bucket(self.world)
        self.env |= bucket.env
        return bucket

    def use_bucket(self):
        self.cloud |= {"results": self.bucket.url, "results_env": list(self.bucket.env)}

    @cached_property
    def laptop(self):
        laptop = Laptop(
            self.world,
            self.api.files() | self.files | {f"{PROJECT}/demo.yaml": yaml.safe_dump(self.config)},
            self.env,
        )
        if self.has_passed_trials:
            give_passes(laptop.machine.file(""), self.cloud["clouds"], self.env)
            laptop.machine.write(_PASSES, laptop.machine.file(_PASSES).read_text())  # as its user's
        return laptop

    @property
    def folder(self):
        return Folder(self.laptop.machine.file(f"{PROJECT}/sweeps/demo"))

    @property
    def machines(self):
        return [rental.machine for rental in self.world.rentals]

    def results(self):
        return Results(self.folder)

    def run(self, *args):
        return self.laptop.start("run", "demo.yaml", "--yes", *args)

    def printed(self, text):
        """How many attempts' output, as mirrored to the laptop, holds this."""
        return sum(text in path.read_text() for path in self.folder.path.glob("runs/*/*/output.log"))

    def let_go(self):
        for rental in self.world.billing:
            (rental.machine.disk / "tmp/go").touch()

    def assert_settled(self, budget_usd=None):
        """No machine is left, the bill is within the budget, and sweeper's account of it is right."""
        assert self.world.billing == []
        assert self.world.bill_usd <= (budget_usd or self.cloud["budget_usd"])
        assert not list(self.laptop.machine.file(".sweeper").glob("open/*"))
        exact_usd = sum((one.ended - one.started) * one.usd_per_hour / 3600 for one in self.world.rentals)
        status = self.laptop.json("status", "demo")
        assert status["state"] != "running"
        assert exact_usd * 0.97 <= status["cost_usd"] <= (budget_usd or self.cloud["budget_usd"])
        return status["cost_usd"] - exact_usd

    def assert_whole(self, xs=None, folder=None):
        assert_sums(Results(folder or self.folder), xs or self.settings["grid"]["x"], self.config["steps"])


def main():
    """Keep a scene up, to try things by hand: python -m tests.standins.cloud.scene"""
    scene = Scene(Path(tempfile.mkdtemp(prefix="standin-")))
    scene.use_bucket()
    print(f"Disks and logs are in {scene.world.path}. Ctrl-C ends it all. For a shell on the laptop:\n")
    print(shlex.join(scene.laptop.machine.command("bash", cwd=PROJECT)), flush=True)
    signal.pause()


if __name__ == "__main__":
    main()
