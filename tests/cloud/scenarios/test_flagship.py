"""The bundled study on a rented machine, made small by overrides alone."""

from pathlib import Path

import pytest

from sweeper.store.folder import Folder
from sweeper.store.results import Results
from tests.standins.cloud.lambda_api import InstanceType
from tests.standins.cloud.machine import Hardware
from tests.standins.cloud.world import wait_for

pytestmark = [pytest.mark.cloud, pytest.mark.ci, pytest.mark.timeout(2400)]

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist


def as_published(name):
    """Put back the name and the time that Debian takes out of the gzip header, or the checksum is refused."""
    data, time = (FASHION_MNIST / name).read_bytes(), 1504176606 if name.startswith("train") else 1504176627
    header = data[:3] + b"\x08" + time.to_bytes(4, "little") + data[8:10]
    return header + name.removesuffix(".gz").encode() + b"\0" + data[10:]


def test_the_study_installs_torch_trains_and_ends_with_the_laptop_off(scene):
    fetched = []

    def data(request):
        fetched.append(request.sender)
        return 200, as_published(request.path.lstrip("/"))

    scene.world.image.add_torch()
    scene.world.serve("fashion-mnist.s3-website.eu-central-1.amazonaws.com", data, port=80)
    scene.api.types = {"cpu_4x_general": InstanceType("", 0.2, Hardware(compiler=False))}
    scene.files["empty/.keep"] = ""
    bucket = scene.bucket
    small = ["data=fashion_mnist", "model.width=1,2", "label_noise=0.1", "epochs=1", "precision=fp32"]
    small += ["sweeper.resources.gpus=0", "sweeper.resources.bf16=false", "sweeper.cloud.clouds=lambda"]
    small += [f"sweeper.cloud.results={bucket.url}", f"sweeper.cloud.results_env=[{','.join(bucket.env)}]"]
    run = scene.laptop.start("run", "conf/ddd.yaml", "--cloud", "--yes", *small, cwd="empty")
    run.until(lambda: "this computer may sleep" in run.text, "the machine to be set up")
    scene.laptop.switch_off()

    wait_for(lambda: not scene.world.billing, "the machine to release itself", 1200)
    [rental] = scene.world.rentals
    assert rental.ended_by == rental.machine.address and fetched == [rental.machine.address] * 4
    assert list(rental.machine.file(".sweeper/node/env").glob("lib/*/site-packages/torch-*.dist-info"))

    scene.laptop.switch_on()
    pulled = scene.laptop.sweeper("pull", "ddd", cwd="empty").text
    assert "2 done" in pulled and "Figure: sweeps/ddd/report/figure.png" in pulled
    folder = Folder(scene.laptop.machine.file("empty/sweeps/ddd"))
    assert (folder.report / "figure.png").read_bytes().startswith(b"\x89PNG")
    errors = [run.metrics["test_error"] for run in Results(folder).runs]
    print(f"Test errors: {errors}")
    assert len(errors) == 2 and all(0.1 < error < 0.87 for error in errors)  # guessing gets 0.9
    assert not list(scene.laptop.machine.file(".sweeper").glob("open/*"))
