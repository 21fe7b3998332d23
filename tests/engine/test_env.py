"""`sweeper.env` takes effect in a run's process, also where something reads it only as that process starts."""

import json
import subprocess
import sys

import pytest

from sweeper.store.placeholders import ASIDE, UnsetVariable, with_variables
from tests.standins.pool import control

JOB = """
    import json, os, sys
    import numpy, threadpoolctl
    def seen():
        return {
            "hash": hash("text"),
            "hugepage": numpy._core.multiarray._get_madvise_hugepage(),
            "threads": threadpoolctl.threadpool_info()[0]["num_threads"],
            "forked": "sweeper.trial.forked" in sys.modules,
            **{name: os.environ.get(name) for name in ("MINE", "GONE", "OUT")},
        }
    def write(name):
        with open(f"{name}.json", "w") as file:
            json.dump(seen(), file)
    def main(cfg):
        for one in cfg if isinstance(cfg, list) else [cfg]:
            write(one.seed)
        print(os.environ.get("HF_TOKEN"))
    def prepare(configs):
        write("prepare")
"""
ENV = {"NUMPY_MADVISE_HUGEPAGE": 0, "OMP_NUM_THREADS": 1, "GONE": None, "MINE": "s${seed}"}


def seen(project, name):
    return json.loads((project.path / f"{name}.json").read_text())


def hash_with(seed):
    code = [sys.executable, "-c", "print(hash('text'))"]
    return int(subprocess.check_output(code, env={"PYTHONHASHSEED": str(seed)}))


def test_forks_fresh_processes_and_prepare_get_them_from_their_start(project, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "swordfish-12345")
    project.env |= {"GONE": "here", "OMP_NUM_THREADS": "2", "MY_TOKEN": "swordfish-12345"}
    (project.path / "src").mkdir()
    project.code(JOB, "src/job.py")
    env = ENV | {"PYTHONHASHSEED": "${seed}", "HF_TOKEN": "${oc.env:MY_TOKEN}", "PYTHONPATH": "src"}
    project.config({"seed": 0}, grid={"seed": [1, 2]}, env=env, prepare="job:prepare", stack=["seed"])
    said = control(project)[1]
    assert [run.state for run in project.results().runs] == ["done", "done"], said
    for name, seed in (("prepare", 1), (1, 1), (2, 2)):
        shared = {"hugepage": False, "threads": 1, "GONE": None, "OUT": None}
        own = {"hash": hash_with(seed), "MINE": f"s{seed}", "forked": seed == 1 and sys.platform != "darwin"}
        assert seen(project, name) == shared | own
    kept = b"".join(path.read_bytes() for path in project.folder.path.rglob("*") if path.is_file())
    assert b"<secret:MY_TOKEN>\n" in kept and b"swordfish" not in kept


def test_a_command_gets_only_its_own(project):
    project.env["GONE"] = "here"
    (project.path / "bin").mkdir()
    project.code('#!/bin/sh\necho "${MINE-unset} ${GONE-unset}" >"$OUT"', "bin/train")
    (project.path / "bin/train").chmod(0o755)
    env = {"PATH": "bin:${oc.env:PATH}", "MINE": "${x}", "GONE": None, "OUT": "${sweeper:run_dir}/out"}
    project.config({"x": 0}, grid={"x": [1, None]}, env=env, command=["train"])
    said = control(project)[1]
    outputs = [(project.folder.run_dir(run.id) / "out").read_text() for run in project.results().runs]
    assert outputs == ["1 unset\n", "unset unset\n"], said


@pytest.mark.slow
def test_check_and_debug_give_them_to_the_run_and_to_prepare(project):
    project.code(JOB)
    project.config({"seed": 0}, grid={"seed": [1, 2]}, env=ENV, prepare="job:prepare")
    control(project)
    for words, seed in ((["debug", "s", "seed=2"], 2), (["check", "s.yaml", "seed=3"], 3)):
        project.start(*words).communicate()
        for name in ("prepare", seed):
            assert (seen(project, name)["MINE"], seen(project, name)["hugepage"]) == (f"s{seed}", False)


def test_a_jobs_variable_is_read_in_the_job():
    variables = {"A": "<env:SLURM_JOB_ID>/a", "B": "<env:SLURM_TMPDIR,/tmp>/b"}
    env = with_variables({f"{ASIDE}SLURM_JOB_ID": "7"}, variables, "/project")
    assert (env["A"], env["B"]) == ("7/a", "/tmp/b")
    with pytest.raises(UnsetVariable, match=r"reads \$SLURM_JOB_ID, which is not set"):
        with_variables({}, variables, "/project")
