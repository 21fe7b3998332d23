"""Measurements that were made with and without MPS are kept apart, and each mode is packed in its own way."""

from dataclasses import replace

from sweeper.model import GIB, Measurement
from sweeper.schedule.measurements import in_mode
from sweeper.schedule.policy import Scheduler
from sweeper.store.folder import Folder
from sweeper.store.journal import History, Journal
from tests.schedule.simulator import RunProfile, Simulation, lower_bound
from tests.schedule.worlds import machine, run

TURNS = Measurement("a", "card", GIB, GIB, 1, 100, 1, 100, 95)
OVERLAPPED = replace(TURNS, busy_seconds=25, sharing_mode="mps")


def test_each_mode_gets_its_own_measurement_back_from_the_journal(tmp_path):
    journal = Journal(folder := Folder(tmp_path))
    for seen in (OVERLAPPED, TURNS):
        journal.write("measured", **vars(seen))
    journal.close()
    kept = History(folder).measurements.values()
    assert (in_mode(kept, "time"), in_mode(kept, "mps")) == ([TURNS], [OVERLAPPED])


def test_the_other_modes_time_promises_no_gain():
    assert in_mode([TURNS], "mps") == [TURNS]
    assert in_mode([OVERLAPPED], "time")[0].busy_seconds == 100


class Overlapping(Simulation):
    """Under MPS, a run's `load` is its share of the GPU's units, and one run alone makes the GPU read as full."""

    def __init__(self, profiles, on):
        policy = Scheduler("auto", mode="mps")
        observe = policy.observe
        policy.observe = lambda now, run_id, usage: observe(now, run_id, replace(usage, sharing_mode="mps"))
        super().__init__(policy, profiles, [on])

    def _slice(self, working):
        super()._slice(working)
        return float(bool(working))


def study():
    """The study's widths: narrow ones take 1,850 s whatever their arithmetic, and use little of the GPU."""
    return [
        RunProfile(
            run(f"{width}-{seed}", {"width": width, "seed": seed}, tflop=174 * width**2),
            seconds,
            max(2.1 * width**2 / seconds, 0.1),
            2 * GIB,
            cores=0.2,
        )
        for width, seconds in {1: 1850, 4: 1850, 8: 1900, 16: 2300, 32: 3900, 64: 9800}.items()
        for seed in range(3)
    ]


def test_under_mps_a_gpu_that_reads_as_full_is_packed_by_the_runs_speeds():
    profiles = study()
    outcome = Overlapping(profiles, machine()).run()
    assert all(start.mps for _, start in outcome.starts)
    assert outcome.seconds < 1.2 * lower_bound(profiles, [machine()])
