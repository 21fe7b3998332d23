"""A run gets the variables and the start-up code that it would get if it were typed, or does not start."""

import os
from contextlib import chdir
from dataclasses import replace

import pytest

from sweeper.app import regrid
from sweeper.config import load_sweep
from sweeper.errors import SweeperError
from sweeper.worker import session
from tests.standins.pool import control


def loaded(project):
    with chdir(project.path):
        return load_sweep("s.yaml", [])


def test_a_machine_without_a_secret_that_runs_use_starts_none(project, monkeypatch):
    monkeypatch.setenv("SORT_KEY", "length")
    project.code("def main(cfg): pass")
    project.config({"by": "${oc.env:SORT_KEY}"})
    sweep = loaded(project)
    session._check_secrets(sweep, dict(os.environ))
    session._check_secrets(replace(sweep, secrets=("UNUSED_KEY",)), {})
    with pytest.raises(SweeperError, match="reads SORT_KEY, which is not set on"):
        session._check_secrets(sweep, {})


def test_a_live_sweep_takes_no_runs_that_were_planned_with_other_variables(project, monkeypatch):
    def planned(value, x):
        monkeypatch.setenv("SORT_KEY", value)
        project.config({"by": "${oc.env:SORT_KEY}", "x": x})
        return loaded(project)

    project.code("def main(cfg): pass")
    live = planned("length", 1)
    regrid._check(planned("length", 2), live, [], "s")
    with pytest.raises(SweeperError, match=r"need a new start: \$SORT_KEY"):
        regrid._check(planned("random", 2), live, [], "s")


@pytest.mark.parametrize("call", ["main()", "sys.exit(main())"])
def test_a_typed_hydra_app_in_an_optuna_search_runs_its_main_block(project, call):
    project.code(f"""
        import hydra, sys
        SCALE = 1
        @hydra.main(config_path=".", config_name="s", version_base="1.3")
        def main(cfg):
            return cfg.x * SCALE
        if __name__ == "__main__":
            SCALE = 10
            {call}
    """)
    optuna = {"sampler": {"_target_": "optuna.samplers.GridSampler"}, "params": {"x": "1,2"}}
    values = {"defaults": ["_self_", {"override hydra/sweeper": "optuna"}], "hydra": {"sweeper": optuna}}
    project.config(values | {"x": 0}, command=["python", "job.py"])
    said = control(project)[1]
    assert [run.metrics.get("result") for run in project.results().runs] == [10, 20], said


@pytest.mark.slow
@pytest.mark.parametrize("library", ["MKL", "OPENBLAS"])
def test_a_librarys_own_thread_count_holds_in_a_fork(project, library):
    pytest.importorskip("torch")
    project.env |= {"OMP_NUM_THREADS": "1", f"{library}_NUM_THREADS": "2"}
    project.code("""
        import numpy, torch, threadpoolctl  # in this order, or the variable that it sets would end the fork
        def main(cfg):
            pools = threadpoolctl.threadpool_info()
            blas = [one["num_threads"] for one in pools if one["internal_api"] == "openblas"]
            return {"torch": torch.get_num_threads(), "openblas": max(blas)}
    """)
    project.config()
    control(project)
    expected = {"torch": 2, "openblas": 1} if library == "MKL" else {"torch": 1, "openblas": 2}
    assert project.results().runs[0].metrics == expected
