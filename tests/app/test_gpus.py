"""Placing runs on GPUs, end to end: the real Ray and NVML client, on a stand-in NVML library."""

import subprocess
import sys

import pytest

from sweeper.model import GIB
from tests.project import wait_for
from tests.standins import nvml

CLAIMER = """
    import os, time, sweeper
    from tests.standins.nvml import claim
    def main(cfg):
        for step in sweeper.steps(cfg.steps, state={}):
            if not globals().get("claimed"):
                claim(cfg.gib)
                globals()["claimed"] = True
            time.sleep(0.1)
        return {"sees": os.environ["CUDA_VISIBLE_DEVICES"], "port": os.environ["MASTER_PORT"]}
"""


def most_at_once(results, gpu):
    attempts = [one for one in results.history.all_attempts() if gpu in one.gpus]
    return max(sum(other.started <= one.started < other.ended for other in attempts) for one in attempts)


def test_runs_are_pinned_to_the_users_gpus_and_take_whichever_slot_comes_free(project, tmp_path):
    project.env |= nvml.build(tmp_path / "nvml", [nvml.A100] * 3) | {"CUDA_VISIBLE_DEVICES": "2,1"}
    project.code("""
        import glob, os, time
        def main(cfg):
            while cfg.x < 3 and len(glob.glob("done*")) < 5:  # three slots stay taken until the rest are done
                time.sleep(0.05)
            open(f"done{cfg.x}", "w").close()
            return {"sees": os.environ["CUDA_VISIBLE_DEVICES"]}
    """)
    project.config(
        {"x": 0}, grid={"x": "range(8)"}, tflop="${sub:9,${x}}", resources={"gpus": 1, "per_gpu": 2}
    )
    project.run()
    results = project.results()
    assert all([run.metrics["sees"]] == run.attempts[0].gpus for run in results.runs)
    assert len({run.metrics["sees"] for run in results.runs[3:]}) == 1
    assert (most_at_once(results, "1"), most_at_once(results, "2")) == (2, 2)


@pytest.mark.slow
@pytest.mark.parametrize("in_container", [False, True])
def test_auto_packs_by_measured_memory_and_leaves_others_theirs(project, tmp_path, in_container):
    project.env |= nvml.build(tmp_path / "nvml", [nvml.A100], in_container=in_container)
    hold = "from tests.standins.nvml import claim; import time; claim(12, 0); time.sleep(600)"
    subprocess.Popen([sys.executable, "-c", hold], env=project.env)
    wait_for((tmp_path / "nvml" / "claims").read_text)
    project.code(CLAIMER)
    project.config({"seed": 0, "gib": 10, "steps": 60}, grid={"seed": "range(4)"})
    project.run()
    results = project.results()
    assert [one.reason for one in results.history.all_attempts() if one.reason != "paused"] == ["done"] * 4
    assert most_at_once(results, "0") == 2
    assert min(one.peak_gpu_bytes for one in results.history.measurements.values()) >= 10 * GIB * 0.49


@pytest.mark.slow
def test_a_run_gets_whole_gpus_and_torchrun_its_own_port(project, tmp_path):
    project.env |= nvml.build(tmp_path / "nvml", [nvml.A100] * 4)
    project.code("""
        import glob, os, time, sweeper, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        open(f"met{os.environ['MASTER_PORT']}", "w").close()
        while len(glob.glob("met*")) < 2:  # both runs are up at once
            time.sleep(0.05)
        for step in sweeper.steps(3, state={}):
            ranks = torch.tensor(dist.get_rank() + 1)
            dist.all_reduce(ranks)
            sweeper.log(ranks=ranks, rank=dist.get_rank(), sees=os.environ["CUDA_VISIBLE_DEVICES"])
        dist.destroy_process_group()
    """)
    project.env["GLOO_SOCKET_IFNAME"] = "lo"
    project.config({"x": 0}, command=["torchrun", "job.py"], grid={"x": [1, 2]}, resources={"gpus": 2})
    project.run()
    runs = project.results().runs
    assert sorted(",".join(run.metrics["sees"] for run in runs).split(",")) == ["0", "1", "2", "3"]
    assert [(run.step, run.metrics["ranks"], run.metrics["rank"]) for run in runs] == [(2, 3, 0)] * 2

    assert "sweeper.resources.gpus" in project.run("sweeper.resources.gpus=5", "x=3", status=2)


@pytest.mark.slow
def test_a_gpu_that_torch_cannot_use_stops_the_sweep_before_any_run(project, tmp_path):
    project.env |= nvml.build(tmp_path / "nvml", [("Kepler", 12, (3, 5))], cuda=10020, driver="440.1")
    project.code("import torch\ndef main(cfg): pass")
    project.config()
    output = project.run(status=2)
    assert "GPU 0 (Kepler)" in output and "pytorch.org" in output
    assert project.results().runs[0].attempts == []
    project.config(command=["/bin/true", "job.py"])  # another environment may have another torch
    project.run("--dir", "other")


@pytest.mark.slow
def test_a_slurm_jobs_gpus_that_nvml_does_not_see_take_a_run_each_unless_torch_finds_none(project):
    project.env.pop("CUDA_VISIBLE_DEVICES", None)
    project.env |= {"SLURM_JOB_ID": "7", "ROCR_VISIBLE_DEVICES": "2,3"}
    code = """
        import os, time
        def main(cfg):
            time.sleep(0.5)
            return {"sees": os.environ["CUDA_VISIBLE_DEVICES"] + os.environ.get("ROCR_VISIBLE_DEVICES", "")}
    """
    project.code(code)
    project.config({"x": 0}, grid={"x": "range(6)"})
    assert "NVML does not see this job's GPUs" in project.run()
    results = project.results()
    assert {run.metrics["sees"] for run in results.runs} == {"2", "3"}
    assert [most_at_once(results, gpu) for gpu in "23"] == [1, 1]
    project.code(code.replace("import os, time", "import os, time, torch"))
    assert "so runs would train on the CPU" in project.run("x=9", status=2)
