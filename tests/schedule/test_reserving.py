"""What is reserved for a run is what it needs, which may be less than the most that it was seen to take."""

import pytest

from sweeper.model import GIB, Gpu, Machine, Measurement, Usage
from tests.schedule.worlds import run, scheduler


def play(usage_at, use, cores=16, seconds=60, runs=3, **options):
    """Let runs take a step a second on one GPU of 24 GiB. Return the scheduler, and when each started."""
    policy, began = scheduler([run(n) for n in range(runs)], **options), {}
    for now in range(seconds):
        usages = {run_id: usage_at(now - at) for run_id, at in began.items()}
        for run_id, usage in usages.items():
            policy.observe(now, run_id, usage)
        gpu = Gpu("0", "card", 24 * GIB, sum(usage.gpu_bytes for usage in usages.values()), use * bool(began))
        starts = policy.decide(now, [Machine("m", cores, 256 * GIB, 256 * GIB, (gpu,))]).starts
        began |= {start.run_id: now for start in starts}
    return policy, list(began.values())


def stepping(age, gib=1, peak_gib=1, cores=0.1, mode="time"):
    memory = {"gpu_bytes": gib * GIB, "peak_gpu_bytes": peak_gib * GIB}
    return Usage(age, 1000, age, resumable=True, cpu_seconds=age * cores, sharing_mode=mode, **memory)


def test_a_start_up_spike_needs_room_only_while_a_run_starts():
    policy, starts = play(lambda age: stepping(age, 14 if age < 2 else 3, 14), use=0.2)
    assert len(starts) == 3 and starts[1] >= 10 and starts[2] >= starts[1] + 10
    assert {seen.peak_gpu_bytes for seen in policy.measurements()} == {14 * GIB}


@pytest.mark.parametrize(
    ("usage_at", "measurements"),
    [
        (lambda age: stepping(age, 14 if age % 5 == 1 else 3, 14), []),  # it comes back
        (lambda age: stepping(age, 3, 14 if age < 8 else 15), []),  # between two readings
        (lambda age: stepping(age, 3, 10), [Measurement("0", "card", 14 * GIB)]),  # it came late last time
    ],
)
def test_a_peak_that_is_not_only_at_the_start_stays_reserved(usage_at, measurements):
    assert len(play(usage_at, use=0.2, measurements=measurements)[1]) == 1


@pytest.mark.parametrize(("use", "started", "cores"), [(1.0, 6, 0.3), (0.3, 2, 1.05)])
def test_a_run_that_waits_on_its_gpu_does_not_get_a_whole_core(use, started, cores):
    policy, starts = play(
        lambda age: stepping(age, cores=1.05, mode="mps"), use, cores=2.5, seconds=120, runs=6
    )
    assert len(starts) == started
    assert [seen.cores for seen in policy.measurements()] == pytest.approx([cores] * started)
