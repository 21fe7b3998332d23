import gzip
import os
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from sweeper.offers import catalog, prices
from tests.cloud.markets import REAL_CATALOGS, as_csv, put, row


def read(cloud, data, with_gpus=True, spot=False):
    return catalog.offers(cloud, data, with_gpus, spot, disk_gib=73)


def real(cloud, **options):
    if not REAL_CATALOGS.is_dir():
        pytest.skip("the rows of real catalogs are absent")
    return read(cloud, (REAL_CATALOGS / cloud / "vms.csv").read_bytes(), **options)


@pytest.mark.parametrize(
    ("cloud", "instance", "expected"),
    [
        ("aws", "g5.12xlarge", {("A10G", 4, 24)}),
        ("aws", "p4de.24xlarge", {("A100-80GB", 8, 80)}),
        ("lambda", "gpu_8x_a100", {("A100", 8, 40)}),
        ("lambda", "gpu_1x_h100_pcie", {("H100-PCIe", 1, 80)}),
        ("lambda", "gpu_1x_h100_sxm5", {("H100", 1, 80)}),
        ("runpod", "3x_RTX4090_SECURE", {("RTX4090", 3, 24)}),
        ("runpod", "8x_H100-NVL_SECURE", {("H100-NVL", 8, 94)}),
        ("vast", "2x-A100_SXM4-32-65536", {("A100", 2, 40)}),
        ("vast", "1x-A100_PCIE-32-65536", {("A100-80GB", 1, 80)}),
        ("vast", "8x-RTX_A6000-32-65536", {("A6000", 8, 48)}),
        ("vast", "1x-RTX_4090-32-65536", {("RTX4090", 1, 24), ("RTX4090", 1, 48)}),
    ],
)
def test_real_rows_come_out_in_one_set_of_names_and_units(cloud, instance, expected):
    assert {(o.card, o.gpus, o.gpu_memory_gib) for o in real(cloud) if o.instance == instance} == expected


def test_a_spot_price_that_is_zero_or_blank_is_not_an_offer():
    assert not any(offer.spot for cloud in ("vast", "lambda") for offer in real(cloud, spot=True))
    assert not [
        o
        for o in real("aws", spot=True)
        if o.spot and (o.instance, o.region) == ("p5.48xlarge", "eu-north-1")
    ]


def test_a_spot_price_holds_in_its_own_zone_and_the_disk_is_added():
    offers = [o for o in real("aws", spot=True) if (o.instance, o.region) == ("g4dn.xlarge", "us-east-1")]
    assert [(o.zone, round(o.usd_per_hour, 4)) for o in offers] == [(None, 0.534), ("use1-az5", 0.2149)]


def test_nebius_gives_no_memory_and_means_another_card_by_rtx6000():
    info = "{'Gpus': [{'MemoryInfo': {'SizeInMiB': 0}}]}"
    offers = read("nebius", as_csv(row("H100", 3, info=info), row("RTX6000", 2, info=info)))
    assert [(o.card, o.gpu_memory_gib) for o in offers] == [("H100", 80), ("RTXPRO6000", 96)]


def test_a_gcp_card_is_priced_with_a_machine_in_its_own_zone():
    data = as_csv(
        row("", 0.2, name="n1-standard-4", cores=4, memory=15, zone="a", spot=0.05),
        row("", 0.7, name="a2-highgpu-1g", cores=12, memory=85, zone="a"),
        row("T4", 0.35, name="", cores="", memory="", zone="a", spot=0.1),
        row("A100", 2.9, name="", cores="", memory="", zone="a", spot=1.0),
        row("A100", 1.0, name="", cores="", memory="", zone="b"),
    )
    found = {
        (o.instance, o.card, o.spot): round(o.usd_per_hour - 0.01, 4) for o in read("gcp", data, spot=True)
    }
    assert found == {
        ("n1-standard-4", "T4", False): 0.55,
        ("n1-standard-4", "T4", True): 0.15,
        ("a2-highgpu-1g", "A100", False): 3.6,
    }
    assert [offer.instance for offer in read("gcp", data, with_gpus=False)] == ["n1-standard-4"]


@pytest.mark.parametrize("price", ["", "0", "nan", "inf", "-1", "call us"])
def test_no_price_is_invented(price):
    assert read("lambda", as_csv(row("A10", price))) == []


@pytest.mark.parametrize(
    "resave",
    [
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data.decode().encode("utf-16"),
        lambda data: data.replace(b"\r\n", b"\n").rstrip(),
        lambda data: b"\r\n" + data + b"\r\n\r\n",
        lambda data: data + b"1x_L4,L4,1,16,64,0.",
    ],
)
def test_a_catalog_as_people_save_it_reads_the_same(resave):
    data = as_csv(row("A10", 0.75))
    assert read("lambda", resave(data)) == read("lambda", data) != []


@pytest.mark.parametrize("data", [b"", b"<html>Log in</html>", bytes(range(256))])
def test_what_is_no_catalog_is_refused(data):
    with pytest.raises(catalog.Unreadable):
        read("lambda", data)


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path)
            server.awake.wait()
            body = gzip.compress(server.body)
            self.send_response(200)
            self.send_header("Content-Encoding", "gzip")
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *args):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.handle_error = lambda *args: None  # a client that has given up
    server.asked, server.body, server.awake = [], as_csv(row("A10", 0.75)), threading.Event()
    server.awake.set()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SWEEPER_CATALOG_URL", f"http://127.0.0.1:{server.server_port}")
    yield server
    server.awake.set()
    server.shutdown()
    server.server_close()


def grow_old(hours, only_the_digest=False):
    then = time.time() - hours * 3600
    for path in prices.path("vast").parents[1].rglob("*.md5" if only_the_digest else "vms.csv*"):
        os.utime(path, (then, then))


def test_a_catalog_is_fetched_once_and_again_when_it_is_old(mirror):
    assert prices.catalogs(["vast"])["vast"].data == prices.path("vast").read_bytes() == mirror.body
    prices.catalogs(["vast"])
    assert mirror.asked == ["/v8/vast/vms.csv"]
    grow_old(8)
    mirror.body = as_csv(row("A10", 0.5))
    assert prices.catalogs(["vast"])["vast"].data == mirror.body


def test_a_failed_refresh_keeps_the_old_prices_and_their_true_age(mirror):
    before = prices.catalogs(["vast"])["vast"]
    grow_old(100, only_the_digest=True)  # SkyPilot touches the catalog when its own download fails
    mirror.body = b"<html>Log in to the hotel's network</html>"
    after = prices.catalogs(["vast"])["vast"]
    assert (after.data, after.stale, round(after.age_s / 3600)) == (before.data, True, 100)


def test_a_catalog_that_the_user_edited_is_never_replaced(mirror):
    prices.catalogs(["vast"])
    put(prices.path("vast"), mine := as_csv(row("A10", 0.1)))
    grow_old(100)
    assert prices.catalogs(["vast"])["vast"].data == mine


def test_a_server_that_never_answers_is_given_up_on(mirror, monkeypatch):
    mirror.awake.clear()
    monkeypatch.setattr(prices, "PATIENCE_S", 0.1)
    assert prices.catalogs(["vast", "aws"]) == {}
