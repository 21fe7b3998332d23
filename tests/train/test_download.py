"""Fetching a data set from mirrors on loopback that fail in each way."""

import gzip
import hashlib
import io
import itertools
import pickle
import random
import socket
import tarfile
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from torchvision import datasets

from tests.train.samples import config, recipe
from train import data, download

NAMES = {"cifar10": datasets.CIFAR10, "cifar100": datasets.CIFAR100}


def md5(content):
    return hashlib.md5(content).hexdigest()


class Mirrors(BaseHTTPRequestHandler):
    """Serves the server's `content`. The first part of the path says how."""

    def do_GET(self):
        how, content = self.path.split("/")[1], self.server.content
        self.server.asked.append(how)
        if how == "mute":
            self.server.over.wait()
            return
        self.send_response({"missing": 404, "redirects": 302}.get(how, 200))
        self.send_header("Location", "/good/")
        if how != "endless":
            self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        pieces = [content[at : at + 500] for at in range(0, len(content), 500)]
        sent = {"wrong": [content[::-1]], "cut": pieces[:2], "hangs": pieces[:2], "crawls": pieces}
        with suppress(ConnectionError):
            for piece in itertools.repeat(content) if how == "endless" else sent.get(how, [content]):
                self.wfile.write(piece)
                time.sleep(0.02 * (how == "crawls"))
        if how == "hangs":
            self.server.over.wait()

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(download, "SILENCE_S", 1.0)
    monkeypatch.setattr(download, "WINDOW_S", 0.3)
    monkeypatch.setattr(download, "MOST_BYTES", 100_000)
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirrors) as server, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        ports = {"dead": deaf.getsockname()[1]}
        server.url = lambda how: f"http://127.0.0.1:{ports.get(how, server.server_port)}/{how}/"
        server.content, server.asked, server.over = random.randbytes(20_000), [], threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.over.set()
        server.shutdown()


def fetch(server, path, *hows):
    download.fetch([server.url(how) for how in hows], path, md5(server.content))
    assert path.read_bytes() == server.content and list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("how", "why"),
    [
        ("dead", "refused"),
        ("missing", "404"),
        ("mute", "timed out"),
        ("hangs", "timed out"),
        ("crawls", "too slow"),
        ("wrong", "checksum"),
        ("cut", "checksum"),
        ("endless", "too large"),
    ],
)
def test_a_bad_mirror_leads_to_the_next(server, tmp_path, capsys, how, why):
    fetch(server, tmp_path / "data/file", how, "good", "unused")
    assert server.asked == [how, "good"][how == "dead" :]
    assert why in capsys.readouterr().out


def test_a_redirect_is_followed(server, tmp_path):
    fetch(server, tmp_path / "data/file", "redirects")


def test_the_last_mirror_may_be_slow_and_its_progress_is_shown(server, tmp_path, capsys):
    fetch(server, tmp_path / "data/file", "missing", "crawls")
    assert server.asked == ["missing", "crawls"]
    assert "of 0.0 MB from 127.0.0.1 at " in capsys.readouterr().out


def test_a_slow_mirror_gets_its_time_when_all_others_have_failed(server, tmp_path):
    fetch(server, tmp_path / "data/file", "crawls", "missing")
    assert server.asked == ["crawls", "missing", "crawls"]


def test_a_damaged_copy_is_replaced_and_a_sound_one_is_kept(server, tmp_path):
    (tmp_path / "file").write_bytes(server.content[:-1])
    for _ in range(2):
        fetch(server, tmp_path / "file", "good")
    assert server.asked == ["good"]


def test_when_every_mirror_fails_each_reason_is_given_and_nothing_is_left(server, tmp_path):
    with pytest.raises(OSError, match=r"(?s)/missing/: .*404.*/wrong/: .*checksum.*/hangs/: timed out"):
        fetch(server, tmp_path / "file", "missing", "wrong", "hangs")
    assert not list(tmp_path.iterdir())


@pytest.fixture(params=NAMES)
def cifar(request, server, monkeypatch):
    """The name of a CIFAR of six images, whose archive the server has."""
    source = NAMES[request.param]
    batch = pickle.dumps({"data": np.zeros((6, 3072), np.uint8), "labels": list(range(6))})
    meta = pickle.dumps({source.meta["key"]: list("abcdef")})
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        for name, content in {"batch": batch, source.meta["filename"]: meta}.items():
            member = tarfile.TarInfo(f"{source.base_folder}/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    server.content = gzip.compress(packed.getvalue())
    monkeypatch.setattr(source, "url", server.url("torchvision"))
    monkeypatch.setattr(source, "tgz_md5", md5(server.content))
    monkeypatch.setattr(source, "train_list", [("batch", md5(batch))])
    monkeypatch.setattr(source, "test_list", [("batch", md5(batch))])
    monkeypatch.setitem(source.meta, "md5", md5(meta))
    return request.param


@pytest.mark.parametrize(
    ("hows", "asked"),
    [(["good", "unused"], ["good"]), (["wrong", "missing"], ["wrong", "missing", "torchvision"])],
)
def test_cifar_comes_from_the_mirrors_in_order_and_from_torchvision_last(
    cifar, server, monkeypatch, hows, asked
):
    monkeypatch.setitem(data.MIRRORS, cifar, [server.url(how) for how in hows])
    data.prepare([config(f"data={cifar}")])
    assert data.load(recipe(data=cifar)).test_labels.tolist() == list(range(6))
    assert server.asked == asked


@pytest.mark.parametrize("name", NAMES)
def test_each_mirror_names_the_archive_that_torchvision_checks(name):
    assert len(data.MIRRORS[name]) >= 3
    assert all(url.startswith("https://") and f"/{NAMES[name].filename}" in url for url in data.MIRRORS[name])


def test_fashion_mnist_does_not_wait_for_ever(server, monkeypatch):
    monkeypatch.setattr(datasets.FashionMNIST, "mirrors", [server.url("hangs")])
    with pytest.raises(RuntimeError, match=r"(?s)Cannot get fashion_mnist .*timed out"):
        data.prepare([config("data=fashion_mnist")])
