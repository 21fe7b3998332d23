"""What a stand-in NVML cannot show. These want idle GPUs."""

import json
import os
import shutil
import subprocess
import sysconfig
from itertools import pairwise
from pathlib import Path

import pytest
import torch

import sweeper

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]


def gpus():
    return [str(torch.cuda.get_device_properties(i).uuid) for i in range(torch.cuda.device_count())]


def command(project, *args, only=None):
    env = os.environ | ({"CUDA_VISIBLE_DEVICES": f"GPU-{only}"} if only else {})
    program = Path(sysconfig.get_path("scripts"), "sweeper")
    return subprocess.run([program, *args], cwd=project, env=env, capture_output=True, text=True)


def sweep(project, entry, runs, per_gpu, only=None, sharing="time", timeout=None, **config):
    shutil.copy(Path(__file__).with_name("runs.py"), project)
    settings = {
        "entry": f"runs:{entry}",
        "grid": {"index": list(range(runs))},
        "resources": {"gpus": 1, "per_gpu": per_gpu, "sharing": sharing},
        "timeout": timeout,
        "retries": 0,
        "checkpoint_every": "1ms",
        "dashboard": False,
        "wandb": {"mode": "disabled"},
    }
    whole = {"index": 0, "runs": runs, "meeting": str(project), **config, "sweeper": settings}
    (project / "check.yaml").write_text(json.dumps(whole))
    return command(project, "run", "check.yaml", "--local", only=only)


def results(project, finished):
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return sweeper.load(project / "sweeps/check")


def statuses(project):
    return json.loads(command(project, "status", "check", "--json").stdout)["runs"]


def free_bytes():
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(0)[0]


def test_each_run_sees_one_gpu_and_has_it_to_itself(tmp_path):
    runs = results(tmp_path, sweep(tmp_path, "identify", 3 * len(gpus()), per_gpu=1)).runs()
    assert set(runs["visible"]) == {1}
    assert set(runs["gpu"]) == set(gpus())
    for _, on_one_gpu in runs.sort_values("started").groupby("gpu"):
        assert all(first.ended <= second.started for first, second in pairwise(on_one_gpu.itertuples()))


def test_the_users_choice_of_gpus_is_respected(tmp_path):
    runs = results(tmp_path, sweep(tmp_path, "identify", 3, per_gpu=1, only=gpus()[-1])).runs()
    assert list(runs["gpu"]) == [gpus()[-1]] * 3


def test_cuda_works_in_every_fork_of_the_warm_server(tmp_path):
    runs = results(tmp_path, sweep(tmp_path, "identify", 4, per_gpu=2, only=gpus()[0])).runs()
    assert runs[["preloaded", "poisoned", "gradient"]].to_numpy().tolist() == [[1, 0, 128]] * 4


def test_a_run_that_loses_the_race_for_memory_resumes_without_spending_a_retry(tmp_path):
    finished = sweep(tmp_path, "grow", 2, per_gpu=2, only=gpus()[0], bytes=int(0.55 * free_bytes()))
    curves = results(tmp_path, finished).curves()
    assert [list(curve["total"]) for _, curve in curves.groupby("run_id")] == [
        [0, 1, 3, 6, 10, 15, 21, 28, 36, 45]
    ] * 2
    runs = statuses(tmp_path)
    assert [run["state"] for run in runs] == ["done", "done"]
    assert sorted(run["attempts"] for run in runs) == [1, 2]


def test_a_run_too_large_for_the_gpu_fails_with_the_figures(tmp_path):
    finished = sweep(tmp_path, "grow", 1, per_gpu=1, only=gpus()[0], bytes=4 * free_bytes())
    output = " ".join((finished.stdout + finished.stderr).split())
    assert finished.returncode == 1, output
    assert "out of memory alone" in output and "GiB" in output
    assert [(run["state"], run["attempts"]) for run in statuses(tmp_path)] == [("failed", 1)]


@pytest.mark.parametrize(
    ("ending", "attempts", "sharing"),
    [("raise", [1, 1], "mps"), ("hang", [1, 1], "mps"), ("fault", [2, 2], "time")],
)
def test_under_mps_a_run_that_fails_costs_the_other_no_retry(tmp_path, ending, attempts, sharing):
    timeout = (
        "${mul:30,${add:1,${mul:9,${index}}}}" if ending == "hang" else None
    )  # run 0 is killed after 30 s
    config = {"ending": ending, "seconds": 35 if timeout else 10}
    finished = sweep(tmp_path, "busy", 2, 2, gpus()[0], "mps", timeout, **config)
    output = " ".join((finished.stdout + finished.stderr).split())
    if "MPS does not work" in output:
        pytest.skip(output.partition("MPS does not work")[2][:200])
    runs = statuses(tmp_path)
    assert [(run["state"], run["attempts"]) for run in runs] == list(
        zip(("failed", "done"), attempts, strict=True)
    ), output
    assert list(sweeper.load(tmp_path / "sweeps/check").runs()["sharing"].dropna()) == [sharing]
