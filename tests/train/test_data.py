import gzip
import hashlib
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch
from torchvision import datasets

from tests.train.samples import config, fashion_files, recipe
from train import data


def test_noise_makes_that_share_of_labels_wrong_and_favours_no_class():
    labels = torch.arange(90_000) % 10
    shifts = (data.corrupt(labels, 10, 0.2, seed=0) - labels) % 10
    assert shifts.bincount().tolist() == pytest.approx([72_000] + [2_000] * 9, rel=0.07)
    assert float((shifts > 0).float().mean()) == pytest.approx(0.2, abs=0.005)
    assert torch.equal(data.corrupt(labels, 10, 0, seed=0), labels)
    assert (data.corrupt(labels, 10, 1, seed=0) != labels).all()


def test_noise_depends_on_the_seed_and_not_on_the_width_and_spares_the_test_set():
    def labels(**changes):
        loaded = data.load(recipe(data="digits", **changes))
        return loaded.train_labels, loaded.test_labels

    clean, clean_test = labels()
    noisy, test = labels(label_noise=0.2, width=1)
    assert (len(clean), len(test)) == (1000, 797)
    assert 160 < (noisy != clean).sum() < 240
    assert torch.equal(test, clean_test)
    assert torch.equal(noisy, labels(label_noise=0.2, width=64)[0])
    assert not torch.equal(noisy != clean, labels(label_noise=0.2, seed=1)[0] != labels(seed=1)[0])


def test_the_digits_are_scikit_learns():
    from sklearn.datasets import load_digits

    pixels, digits = load_digits(return_X_y=True)
    loaded = data.load(recipe(data="digits"))
    images = torch.cat([loaded.train_images, loaded.test_images]).flatten(1).tolist()
    labels = torch.cat([loaded.train_labels, loaded.test_labels]).tolist()
    assert sorted(zip(images, labels, strict=True)) == sorted(zip(pixels.tolist(), digits, strict=True))


@pytest.fixture
def mirror(monkeypatch):
    """torchvision's Fashion-MNIST mirror, on loopback, with a few of the real images."""
    files = {f"/{name}.gz": gzip.compress(content) for name, content in fashion_files(200, 50).items()}
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(200 if self.path in files else 404)
            self.end_headers()
            self.wfile.write(files.get(self.path, b""))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setattr(datasets.FashionMNIST, "mirrors", [f"http://127.0.0.1:{server.server_port}/"])
        resources = [(path[1:], hashlib.md5(content).hexdigest()) for path, content in files.items()]
        monkeypatch.setattr(datasets.FashionMNIST, "resources", resources)
        yield files, asked
        server.shutdown()


def test_runs_that_start_at_once_share_one_download_in_the_cache(mirror, tmp_path):
    files, asked = mirror
    with ThreadPoolExecutor(4) as pool:
        loaded = list(pool.map(data.load, [recipe(data="fashion_mnist")] * 4))
    assert sorted(asked) == sorted(files)
    assert (tmp_path / "cache/sweeper/data/FashionMNIST").is_dir()
    assert {one.train_images.shape for one in loaded} == {(200, 28, 28, 1)}


def test_prepare_downloads_so_that_runs_need_not(mirror):
    files, asked = mirror
    data.prepare([config("data=fashion_mnist"), config("data=digits")])
    assert sorted(asked) == sorted(files)
    files.clear()
    assert len(data.load(recipe(data="fashion_mnist")).test_labels) == 50


def test_a_failed_download_says_what_to_do(mirror):
    mirror[0].clear()
    with pytest.raises(RuntimeError, match=r"(?s)Cannot get fashion_mnist into .*404.*set data\.root"):
        data.load(recipe(data="fashion_mnist"))


@pytest.mark.parametrize(
    ("name", "source", "classes"), [("cifar10", "CIFAR10", 10), ("cifar100", "CIFAR100", 100)]
)
def test_cifar_is_read_from_an_existing_copy(name, source, classes, tmp_path, monkeypatch):
    source = getattr(datasets, source)
    folder = tmp_path / source.base_folder
    folder.mkdir()

    def write(file, content):
        (folder / file).write_bytes(pickled := pickle.dumps(content))
        return hashlib.md5(pickled).hexdigest()

    planes = np.random.default_rng(0).integers(0, 80, (6, 3, 32, 32), dtype=np.uint8)
    planes *= np.arange(1, 4, dtype=np.uint8)[:, None, None]
    batch = {"data": planes.reshape(6, -1), "labels" if classes == 10 else "fine_labels": [0, 1, 2, 3, 4, 9]}
    meta = write(source.meta["filename"], {source.meta["key"]: list(map(str, range(classes)))})
    monkeypatch.setitem(data.MIRRORS, name, [])
    monkeypatch.setattr(source, "url", (tmp_path / "absent.tar.gz").as_uri())
    monkeypatch.setattr(source, "train_list", [(file, write(file, batch)) for file in "ab"])
    monkeypatch.setattr(source, "test_list", [("c", write("c", batch))])
    monkeypatch.setitem(source.meta, "md5", meta)

    loaded = data.load(recipe(data=name, data_root=str(tmp_path)))
    assert (loaded.classes, len(loaded.train_labels)) == (classes, 12)
    assert loaded.test_labels.tolist() == [0, 1, 2, 3, 4, 9]
    assert np.array_equal(loaded.test_images.permute(0, 3, 1, 2), planes)
    assert loaded.mean.tolist() == pytest.approx(planes.mean((0, 2, 3)))
    assert loaded.deviation.tolist() == pytest.approx(planes.std((0, 2, 3)))


@pytest.mark.parametrize(
    "override",
    [
        "precision=bf32",
        "label_noise=20",
        "model.width=0",
        "model.width=1.5",
        "epochs=many",
        "epochs=inf",
        "optimizer.lr=nan",
        "seed=-1",
        "accumulate=129",
        "data.augment=maybe",
        "fast_path=false",
    ],
)
def test_prepare_refuses_a_bad_value_by_name(override):
    with pytest.raises(ValueError, match=f"config's {override.partition('=')[0]} is .* Make it"):
        data.prepare([config("data=digits", override)])
