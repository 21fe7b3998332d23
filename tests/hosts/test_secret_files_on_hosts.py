"""A held-back file that the runs need, on hosts with the real sshd, uv and Ray."""

import zipfile

import pytest

from tests.hosts.test_scenarios import project
from tests.standins.cloud import laptop

pytestmark = [pytest.mark.hosts, pytest.mark.timeout(900)]

TRAIN = """
    import json, os, mine
    def main(cfg):
        json.dump({"refreshed": mine.PIN}, open("token.json", "w"))
        open("stray.txt", "w").write("kept")
        return {"loss": len(mine.PIN), "mode": os.stat(mine.__file__).st_mode & 0o777}
"""


def test_a_host_gets_it_and_neither_keeps_it_nor_sends_it_back(lab):
    host = lab.add("lab1")
    project(lab, lrs=[0.01])
    lab.write("train.py", TRAIN)
    lab.write("mine.py", "PIN = 'MADE_UP'")
    lab.write("token.json", "{}")
    lab.write("secrets.yaml", "pin: MADE_UP")
    lab.laptop.machine.file(f"{laptop.PROJECT}/mine.py").chmod(0o600)

    said = " ".join(lab.sweeper("run", "sweep.yaml", "--hosts", "lab1").text.split())
    assert "The hosts get mine.py, token.json." in said and "does not name them: secrets.yaml." in said
    assert lab.results().runs[0].metrics == {"loss": 7, "mode": 0o600}
    assert [path.name for path in lab.folder.path.glob("strays/**/*.*")] == ["stray.txt"]
    for path in filter(lambda path: path.is_file(), lab.folder.path.rglob("*")):
        assert b"MADE_UP" not in path.read_bytes()
        assert path.suffix != ".zip" or "mine.py" not in zipfile.ZipFile(path).namelist()
    left = {path.name for path in host.file(".sweeper/hosts").glob("*/lab1/sky_workdir/*")}
    assert "train.py" in left and not left & {"mine.py", "token.json", "secrets.yaml"}
