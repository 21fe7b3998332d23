"""The sizes of stacks, on a simulated clock. A stack takes `seconds(width, size)`, whatever runs beside it."""

from collections import Counter

import pytest

from sweeper.model import GIB, Gpu, Machine, Reason, Run, Usage
from sweeper.schedule.stacking import StackScheduler

STEPS, START_S = 1000, 5.0


def runs_of(widths, seeds, **declared):
    return [
        Run(f"{w}-{s}", {"width": w, "seed": s}, {}, **{name: of(w) for name, of in declared.items()})
        for w in widths
        for s in range(seeds)
    ]


def play(runs, gpus, seconds, tick_s=5.0, workers=1, prune=lambda now: []):
    """Return the time taken, and each stack's start, width and size."""
    saved, running, starts, now = Counter(), {}, [], 0.0
    by_id, left = {run.id: run for run in runs}, {run.id for run in runs}
    scheduler = StackScheduler(1, [], [], "time", ["seed"], None, saved.__getitem__)
    scheduler.workers = workers
    machine = Machine(
        "m", 64, 256 * GIB, 256 * GIB, tuple(Gpu(str(n), "G", 24 * GIB, use=1) for n in range(gpus))
    )
    for run in runs:
        scheduler.add(run)
    while left:
        for start in scheduler.decide(now, [machine]).starts:
            ids = (start.run_id, *start.others)
            assert len({saved[one] for one in ids}) == 1
            running[ids] = now
            starts.append((now, by_id[ids[0]].params["width"], len(ids)))
        now += tick_s
        for run_id in set(prune(now)) & left:
            scheduler.pruned(run_id, is_urgent=False)
            left.remove(run_id)
        paused = scheduler.regroup(True)
        for ids, began in list(running.items()):
            first, whole_s = saved[ids[0]], seconds(by_id[ids[0]].params["width"], len(ids))
            step = min(first + int(max(0, now - began - START_S) / whole_s * STEPS), STEPS)
            usage = Usage(step, STEPS, now - began, first, resumable=True, peak_gpu_bytes=GIB)
            for run_id in ids:
                scheduler.observe(now, run_id, usage)
            if step == STEPS or set(ids) & set(paused):
                del running[ids]
                for run_id in sorted(ids, key=lambda one: one not in left):
                    reason = Reason.DONE if step == STEPS else Reason.PAUSED
                    scheduler.ended(now, run_id, reason if run_id in left else Reason.PRUNED, usage)
                    saved[run_id] = step
                    if step == STEPS:
                        left.discard(run_id)
                    elif run_id in left:
                        scheduler.add(by_id[run_id], step / STEPS)
    return now, starts


def study_s(width, size):
    return 1800 + 2 * width**2 * size


WIDTHS = [1, 2, 4, 8, 16, 32, 64]
DECLARED = {"takes_s": lambda width: study_s(width, 1)}


def test_one_gpu_stacks_all_the_seeds():
    _, starts = play(runs_of(WIDTHS, 3, **DECLARED), 1, study_s, 30)
    assert [size for _, _, size in starts] == [3] * 7


@pytest.mark.parametrize(("gpus", "workers"), [(8, 1), (1, 8)])
def test_the_widest_runs_are_not_stacked_where_other_gpus_would_stand_idle(gpus, workers):
    _, starts = play(runs_of(WIDTHS, 3, **DECLARED), gpus, study_s, 30, workers)
    assert [size for _, width, size in starts if width == 64] == [1, 1, 1]


def test_a_stack_of_runs_that_nobody_knew_to_be_long_is_split_for_an_idle_gpu():
    def seconds(width, size):
        return 50 + (3000 * size if width == 0 else 0)

    taken_s, _ = play(runs_of(range(12), 3), 4, seconds)
    assert taken_s < 1.15 * seconds(0, 1)


@pytest.mark.parametrize("gpus", [2, 3, 4])
def test_stacks_that_gain_nothing_end_the_sweep_no_later_than_lone_runs(gpus):
    taken_s, _ = play(runs_of([1], 10), gpus, lambda width, size: 100 * size)
    assert taken_s <= -(-10 // gpus) * (100 + START_S)


@pytest.mark.parametrize("best", [8, 64])
def test_the_size_is_found_by_measurement(best):
    def seconds(width, size):  # past the best size, a stack falls out of the cache
        return 60 + size * max(1, size / best) ** 2 * 4

    _, starts = play(runs_of([1], 640), 1, seconds)
    assert Counter(size for _, _, size in starts).most_common(1)[0][0] == best


@pytest.mark.parametrize(("at_s", "sizes"), [(100, [8, 2]), (790, [8])])
def test_a_stack_is_formed_anew_without_its_pruned_members_once_that_pays(at_s, sizes):
    losers = [f"1-{seed}" for seed in range(6)]
    _, starts = play(
        runs_of([1], 8), 1, lambda width, size: 100 * size, prune=lambda now: losers * (now == at_s)
    )
    assert [size for _, _, size in starts] == sizes
