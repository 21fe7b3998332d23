"""The real uv chooses a build of torch, from stand-ins for PyPI and PyTorch's index whose wheels are empty."""

import io
import os
import socketserver
import ssl
import subprocess
import sys
import threading
import zipfile
from pathlib import Path
from urllib.parse import unquote

import pytest

from sweeper import programs
from sweeper.backends.remote import install
from tests.fleet.rig import CHECKOUT
from tests.standins.cloud.web import handler

_CUDA = {"cu126": "nvidia-cuda-runtime-cu12==12.6.77", "cu128": "nvidia-cuda-runtime-cu12==12.8.90"}
_CUDA |= {"cu130": "cuda-toolkit==13.0.2", "cu132": "cuda-toolkit==13.2.1", "cpu": None}
# By index, the versions of torch and the CUDA of each.
_TORCHES = {
    "simple": {"2.11.0": "cu130", "2.14.1": "cu130", "2.16.0": "cu132"},
    "whl/cu126": {"2.11.0+cu126": "cu126", "2.14.1+cu126": "cu126"},
    "whl/cu128": {"2.11.0+cu128": "cu128"},
    "whl/cpu": {"2.14.1+cpu": "cpu"},
}


def packages(index):
    """Yield the name, version and requirement of each wheel. Each torchvision needs its own torch."""
    for version, cuda in _TORCHES.get(index, {}).items():
        yield "torch", version, _CUDA[cuda]
        minor = int(version.split(".")[1])
        yield "torchvision", version.replace(f"2.{minor}", f"0.{minor + 15}"), f"torch=={version}"
    yield from ((*pin.split("=="), None) for pin in filter(None, _CUDA.values()))


def answer(request):
    index, _, rest = unquote(request.path).strip("/").rpartition("/")
    wheels = {f"{one[0].replace('-', '_')}-{one[1]}-py3-none-any.whl": one for one in packages(index)}
    if rest not in wheels:
        links = [f'<a href="/{index}/{file}">{file}</a>' for file, one in wheels.items() if one[0] == rest]
        return 200 if links else 404, "".join(links).encode(), {"Content-Type": "text/html"}
    (name, version, needs), data = wheels[rest], io.BytesIO()
    with zipfile.ZipFile(data, "w") as wheel:
        info = f"{name.replace('-', '_')}-{version}.dist-info"
        about = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        wheel.writestr(f"{info}/METADATA", about + (f"Requires-Dist: {needs}\n" if needs else ""))
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")
    return 200, data.getvalue()


@pytest.fixture(scope="module")
def proxy(tmp_path_factory):
    """An HTTPS proxy on loopback that answers for every host itself."""
    folder = tmp_path_factory.mktemp("index")
    made = ["-keyout", folder / "key", "-out", folder / "cert", "-subj", "/CN=index"]
    subprocess.run(
        ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *made], check=True, capture_output=True
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(folder / "cert", folder / "key")

    class Index(handler(answer, folder / "log")):
        def do_HEAD(self):
            self.send_error(405)

    class Tunnel(socketserver.StreamRequestHandler):
        def handle(self):
            while self.rfile.readline().strip():
                pass
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            with tls.wrap_socket(self.connection.dup(), server_side=True) as secure:
                Index(secure, self.client_address, self.server)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_address[1]}"
        server.shutdown()


@pytest.fixture
def choose(proxy, tmp_path, monkeypatch):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    hosts = "pypi.org download.pytorch.org"
    for name, value in {
        "PATH": path,
        "HTTPS_PROXY": proxy,
        "https_proxy": proxy,
        "UV_INSECURE_HOST": hosts,
        "UV_NO_CONFIG": "1",
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("VIRTUAL_ENV", str(tmp_path / "env"))
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "cache"))
    subprocess.run(["uv", "venv", "-q", "--python", sys.executable, tmp_path / "env"], check=True)

    def choose(torch, driver_cuda, capability):
        vision = torch.replace(torch[:4], f"0.{int(torch[2:4]) + 15}")
        (tmp_path / "requirements.txt").write_text(f"torchvision=={vision}")
        (tmp_path / "constraints.txt").write_text(f"torch=={torch}\ntorchvision=={vision}")
        return install.choose(tmp_path, driver_cuda, capability)

    return choose


@pytest.mark.parametrize(
    ("torch", "driver_cuda", "capability", "installed", "note"),
    [
        ("2.14.1", 13.0, 89, "2.14.1", ""),
        ("2.14.1", 12.8, 86, "2.14.1+cu126", "the CUDA 12.6 build of torch 2.14.1"),
        ("2.14.1", 12.4, 86, "2.14.1+cu126", "the CUDA 12.6 build of torch 2.14.1"),
        ("2.11.0", 12.8, 120, "2.11.0+cu128", "the CUDA 12.8 build of torch 2.11.0"),
        ("2.16.0", 13.0, 89, "2.16.0", ""),
        ("2.14.1", None, 0, "2.14.1+cpu", ""),
        ("2.16.0", None, 0, "2.16.0", ""),
    ],
)
def test_a_machine_gets_a_torch_that_it_can_run(choose, torch, driver_cuda, capability, installed, note):
    chosen, said = choose(torch, driver_cuda, capability)
    assert chosen.ok and f"+ torch=={installed}\n" in chosen.said, chosen.said
    assert note in said and bool(said) == bool(note)


@pytest.mark.parametrize("machine", [("2.14.1", 11.8, 86), ("2.14.1", 12.8, 120), ("2.16.0", 12.8, 86)])
def test_a_machine_never_gets_another_version(choose, machine):
    chosen, said = choose(*machine)
    assert chosen is None and f"its driver stops at CUDA {machine[1]}" in said


def test_torch_keeps_its_version_when_the_other_versions_cannot_be_had(choose, tmp_path):
    (tmp_path / "requirements.txt").write_text("torchvision")
    (tmp_path / "constraints.txt").write_text("torch==2.14.1\ntorchvision==0.0.1")
    assert install.choose(tmp_path, 13.0, 89)[0].torch == "2.14.1"


@pytest.mark.parametrize("name", ["node-gpu-probe", "node-bootcheck", "node-install"])
def test_what_runs_before_the_install_loads_little(name):
    """It has only the standard library, of Python 3.10, on which most of sweeper cannot be imported."""
    script = f"import sys, {programs.MODULES[name]}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-S", "-c", script], cwd=CHECKOUT, text=True).split()
    packages = {module.split(".")[1] for module in loaded if module.startswith("sweeper.")}
    assert packages <= {"backends", "errors", "offers"}
