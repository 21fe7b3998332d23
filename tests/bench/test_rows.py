"""From runs whose true length is known to a bench's rows."""

from dataclasses import asdict, replace

import pytest

from sweeper.bench import fit, rows, sample
from sweeper.bench.candidates import Candidate, MachineBench
from sweeper.model import GIB, Run
from sweeper.offers.work import work_left
from sweeper.settings import Settings
from sweeper.store import grids, leases
from sweeper.store.folder import Folder
from sweeper.store.journal import History
from tests.bench.rig import Code, machine, play
from tests.cloud.folder_provider import offer
from tests.cloud.markets import sweep_of
from tests.schedule.workloads import STUDY_S


def small_folder(tmp_path, small, name="0001"):
    folder = Folder(tmp_path / "s" / "bench" / name)
    folder.create()
    grids.save(folder, small)
    return folder


@pytest.fixture
def bench(tmp_path):
    def bench(code, count=1, on=None, settings=None, each=None, **options):
        sweep = sweep_of(tmp_path, count, **each or {})
        sweep = replace(sweep, settings=Settings.model_validate({"entry": "a:b", **(settings or {})}))
        folder = small_folder(tmp_path, sample.to_time(sweep))
        play(folder, code, on, usd_per_hour=sweep.settings.usd_per_hour, **options)
        made.work = work_left(sweep, Folder(tmp_path / "s"), whole=True)
        made.rounds, made.folder = rows.played(History(folder)), folder
        return rows.read(MachineBench(folder), made.work)

    made = bench
    return bench


def test_the_published_example_comes_to_its_published_costs(tmp_path):
    """From the documentation of SkyPilot's `sky bench`: seconds a step, dollars an hour, and the whole job."""
    published = {
        "K80": ("Tesla K80", 12, 1.1548, 0.18, 1.91),
        "T4": ("Tesla T4", 16, 0.6429, 0.526, 3.11),
        "A10G": ("NVIDIA A10G", 24, 0.1859, 1.006, 1.76),
        "V100": ("Tesla V100-SXM2-16GB", 16, 0.2005, 2.95, 5.51),
    }
    sweep, machines_benched = sweep_of(tmp_path, 1), []
    for card, (name, gib, step_s, price, _) in published.items():
        folder = small_folder(tmp_path, sample.to_time(sweep), card)
        rented = offer(usd_per_hour=price, cloud="aws", card=card, gpu_memory_gib=gib)
        terms = {"limit": 1e12, "boot_by": 0, "setup_s": 0, "results": "laptop", "checkpoints_every_s": 0}
        lease = leases.write(leases.order(card, folder, offer=asdict(rented), **terms), "rented")
        play(folder, Code(33_000, step_s), machine(name, gib=gib), card, "aws", price, setup_s=120)
        leases.write(lease, "released", exact=True, reason="finished")
        machines_benched.append(MachineBench(folder, Candidate([rented])))
    work = work_left(sweep, Folder(tmp_path / "s"), whole=True)
    table = rows.marked([rows.read(benched, work) for benched in machines_benched])
    for row, (_, _, step_s, price, usd) in zip(table, published.values(), strict=True):
        assert row.sec_per_step == pytest.approx(step_s)
        assert row.usd_per_step == pytest.approx(step_s * price / 3600)
        assert row.est_usd == pytest.approx(usd, rel=0.05)
    assert [(row.resources, row.cheapest, row.fastest) for row in table if row.cheapest or row.fastest] == [
        ("1×A10G on AWS", True, True)
    ]


def test_the_pace_leaves_out_the_warm_up_and_counts_evaluation_and_checkpoints(bench):
    code = Code(10_000, 0.5, first_s=40, eval_every=50, eval_s=10, save_s=30)
    row = bench(code, settings={"metric": {"name": "loss"}, "checkpoint_every": "5m", "usd_per_hour": 2})
    assert row.sec_per_step == pytest.approx(0.7) and row.steps < 200
    saves = 1 + 7040 // 300
    assert row.est_hours * 3600 == pytest.approx(40 + 7000 + saves * 30, rel=0.005)
    assert (row.est_usd, row.notes) == (pytest.approx(2 * row.est_hours), [])
    assert bench.work.checkpoint_bytes == 1000 and not list(bench.folder.path.rglob("*.ckpt"))


def test_an_evaluation_that_was_never_seen_is_owned_up_to(bench):
    row = bench(Code(eval_every=5000), settings={"metric": {"name": "loss"}})
    assert row.status == "finished" and "may leave out evaluation" in row.notes[0]


def test_a_run_that_is_nearly_over_is_left_to_finish(bench):
    row = bench(Code(steps=36, eval_every=36, eval_s=20))
    assert (row.steps, row.est_hours * 3600) == (36, pytest.approx(38))


@pytest.mark.parametrize(
    ("code", "tried", "best", "gain"),
    [
        (Code(load=1.0), [1, 2], 1, 1),
        (Code(load=0.25), [1, 2, 4, 8], 4, 4),
        (Code(load=0.1, gib=7), [1, 2, 3], 3, 3),  # the GPU's memory
        (Code(load=0.1, cores=8), [1, 2], 2, 2),  # the machine's cores
    ],
)
def test_packing_doubles_while_it_pays_and_the_estimate_follows(bench, code, tried, best, gain):
    row = bench(code, count=24)
    first = bench.rounds[0].run_id
    assert [one.copies for one in bench.rounds if one.run_id == first] == tried
    assert row.best_per_gpu == best
    assert row.est_hours * 3600 == pytest.approx(24 * 5000 / gain, rel=0.01)


WITH_MPS = replace(machine(cores=2), has_mps=True)
NARROW = Code(units=0.25, cores=1, gib=2)  # it reads as 100%, and spins on a core while it waits


@pytest.mark.parametrize(("sharing", "hours", "best"), [("time", 40, 1), ("mps", 10, 4)])
def test_both_modes_are_timed_and_the_advice_says_what_mps_would_save(bench, sharing, hours, best):
    settings = {"resources": {"sharing": sharing}, "usd_per_hour": 0.5}
    row = bench(replace(NARROW, steps=12_000), count=24, on=WITH_MPS, settings=settings)
    tried = [(one.sharing_mode, one.copies) for one in bench.rounds if one.run_id == bench.rounds[0].run_id]
    assert tried == [("time", 1), ("time", 2), ("mps", 2), ("mps", 4), ("mps", 8)]
    assert row.hours_by_sharing == pytest.approx({"time": 40, "mps": 10}, rel=0.01)
    assert (row.est_hours, row.best_per_gpu) == (pytest.approx(hours, rel=0.01), best)
    said = "about 10.00 h under MPS and 40.00 h without, a saving of $15.00. Let the runs overlap"
    assert [said in line for line in row.advice if "MPS" in line] == [True] * (sharing == "time")


@pytest.mark.parametrize("sharing", ["time", "mps"])
def test_mps_is_not_advised_for_runs_that_fill_the_gpu(bench, sharing):
    row = bench(Code(gib=10), count=4, on=WITH_MPS, settings={"resources": {"sharing": sharing}})
    assert ["sharing=time" in line for line in row.advice] == [True] * (sharing == "mps")


def test_where_mps_does_not_work_it_is_tried_once_and_nothing_is_expected_of_it(bench):
    row = bench(NARROW, count=24, on=WITH_MPS, settings={"resources": {"sharing": "mps"}}, mps_works=False)
    assert [one.failure for one in bench.rounds if one.sharing_mode == "mps"] == ["no_mps"]
    assert row.est_hours * 3600 == pytest.approx(24 * 5000, rel=0.01) and row.hours_by_sharing is None
    assert "for runs that take turns" in row.notes[0]


def test_cpu_runs_that_slow_each_other_are_estimated_at_their_packed_pace(bench):
    row = bench(Code(load=0.4, cores=1), count=8, on=machine(None, cores=4))
    assert (row.resources, row.best_per_gpu, row.peak_gpu_gib) == ("4 cores here", 4, None)
    assert row.est_hours * 3600 == pytest.approx(8 * 5000 * 0.4, rel=0.01)


def test_the_smallest_the_largest_and_one_between_stand_for_the_rest(bench):
    work = [8, 1, 64, 2, 32, 4, 16]
    row = bench(lambda run: Code(step_s=run.tflop / 40), count=7, each={"tflop": work})
    assert [work[int(one.run_id, 16)] for one in bench.rounds if one.alone] == [64, 1, 8]
    assert row.est_hours * 3600 == pytest.approx(sum(work) / 40 * 10_000, rel=0.01)


def test_a_bench_of_the_study_finds_its_floor_and_its_rate(bench):
    work = {174 * width**2: seconds for width, seconds in STUDY_S.items()}
    each = {"tflop": [*work] * 3}
    row = bench(lambda run: Code(4000, work[run.tflop] / 4000), count=21, each=each)
    assert row.est_hours * 3600 == pytest.approx(3 * sum(work.values()), rel=0.03)


def test_a_script_that_logs_only_to_tensorboard_is_timed_by_its_rows(bench):
    row = bench(Code(200, says="tensorboard"))
    assert (row.steps, row.sec_per_step) == (200, pytest.approx(0.5))


def test_without_tflop_the_whole_numbers_tell_the_size(tmp_path):
    points = [
        {"lr": lr, "width": width, "seed": seed}
        for lr in (9.0, 0.1)
        for width in (4, 64, 16)
        for seed in (1, 99)
    ]
    runs = tuple(Run(str(n), point, point) for n, point in enumerate(points))
    chosen = sample.representatives(replace(sweep_of(tmp_path), runs=runs))
    assert [run.params for run in chosen] == [{"lr": 0.1, "width": w, "seed": 1} for w in (64, 4, 16)]


def test_code_that_reports_no_steps_still_gets_duration_and_cost(bench):
    row = bench(Code(200, says="nothing"), settings={"usd_per_hour": 3.6}, setup_s=20)
    assert (row.status, row.steps, row.sec_per_step, row.usd_per_step) == ("finished", None, None, None)
    assert (row.duration_s, row.spent_usd) == pytest.approx((120, 0.12), rel=0.02)
    assert (row.setup_s, row.est_usd) == pytest.approx((20, 0.12))


@pytest.mark.parametrize(("says", "sec_per_step"), [("rows", 0.5), ("nothing", None)])
def test_a_run_of_unknown_length_is_cut_short_and_gets_no_estimate(bench, says, sec_per_step):
    row = bench(Code(says=says), count=3, settings={"usd_per_hour": 1})
    assert (row.status, row.sec_per_step, row.est_usd) == ("finished", sec_per_step, None)
    assert 600 < row.duration_s < 900 and row.spent_usd > 0 and "There is no estimate" in row.notes[0]
    assert not any(one.seconds for one in History(bench.folder).measurements.values())


def test_a_crash_is_a_row_with_its_reason_and_its_cost(bench):
    row = bench(Code(crashes=True), count=3, settings={"usd_per_hour": 1})
    assert (row.status, row.est_usd, len(bench.rounds)) == ("failed", None, 1) and row.spent_usd > 0
    assert row.reason == f"n=2: Boom\nLog: sweeper logs {bench.folder.name} {bench.rounds[0].run_id}"
    assert rows.marked([row]) == [row]


def test_a_gpu_that_is_too_small_is_remembered_without_what_others_held(bench):
    on = machine()
    on = replace(on, gpus=(replace(on.gpus[0], used_bytes=4 * GIB),))
    assert "out of memory" in bench(Code(gib=22), on=on).reason
    assert bench.work.estimator.peak_gpu_bytes == 20 * GIB


def test_a_gpu_that_others_use_is_pointed_out(bench):
    on = machine()
    row = bench(Code(), on=replace(on, gpus=(replace(on.gpus[0], use=0.9),)))
    assert "Other processes were using the GPU" in row.notes[0]


@pytest.mark.parametrize(("lasts_s", "status"), [(20, "failed"), (45, "finished")])
def test_the_budget_spoils_a_row_only_if_it_ends_before_each_run_was_timed_alone(bench, lasts_s, status):
    row = bench(Code(), count=3, lasts_s=lasts_s)
    assert row.status == status and (row.est_hours is None) == (status == "failed")
    assert status == "finished" or "Raise --budget" in row.reason


@pytest.mark.parametrize(
    ("code", "options", "said"),
    [
        (Code(gib=12), {}, None),
        (Code(gib=12, load=0.3, cores=1), {}, "GPU use was 30% while each run kept 1.0 cores busy"),
        (Code(gib=1, load=0.25, cores=1), {"count": 8}, None),  # packing fills the GPU
        (
            Code(load=0.25),
            {"count": 8, "settings": {"resources": {"per_gpu": 1}}},
            "4 runs at once got 4.0× as much",
        ),
        (Code(gib=2), {"settings": {"usd_per_hour": 1}}, "At most 2.0 of a GPU's 24 GiB was used"),
        (Code(600, gib=12), {"settings": {"usd_per_hour": 1}, "setup_s": 300}, "would take 5.0 min, 50%"),
        (lambda run: Code(gib=12, step_s=0.5 / run.gpus**0.9), {"each": {"gpus": 4}}, None),
        (
            lambda run: Code(gib=12, step_s=1 / run.gpus**0.5),
            {"each": {"gpus": 4}},
            "4 GPUs it is 2.0× as fast",
        ),
    ],
)
def test_advice_after_a_bench(bench, code, options, said):
    advice = bench(code, on=machine(gpus=4 if "each" in options else 1), **options).advice
    assert [said in line for line in advice] == [True] if said else advice == []


@pytest.mark.parametrize(
    ("start", "code", "answer", "said"),
    [
        (32, lambda n: Code(gib=n / 10), 216, "n=216 takes 21.6 of 24.0 GiB; 220 takes 22.0, over 90%"),
        (4096, lambda n: Code(gib=n * 4), 5, "n=5 takes 20.0 of 24.0 GiB; 6 takes 24.0, over 90%"),
        (1, lambda n: Code(gib=n * 13), 1, "2 ran out of memory"),
        (8, lambda n: Code(crashes=n > 20), 20, "it failed at n=21: Boom"),
        (8, lambda n: Code(), fit.MOST, "this key seems not to decide the memory"),
        (8, lambda n: Code(gib=23), None, "Even n=1 leaves the GPU no headroom"),
        (8, lambda n: Code(gib=25), None, "n=1: out of memory"),
        (8, lambda n: Code(crashes=True), None, "n=8: Boom"),
    ],
)
def test_fit_bisects(tmp_path, start, code, answer, said):
    sweep = sweep_of(tmp_path)
    rungs = [Run(str(n), {"n": n}, {"n": n}) for n in fit.ladder(start)]
    folder = small_folder(tmp_path, sample.to_fit(sweep, rungs, "n", start))
    play(folder, lambda run: code(run.params["n"]))
    row = rows.read(MachineBench(folder), work_left(sweep, Folder(tmp_path / "s"), whole=True))
    assert (row.fit, row.status) == (answer, "finished" if answer else "failed")
    assert said in (row.notes[0] if answer else row.reason)
    assert len(History(folder).rounds) <= 18 and not History(folder).measurements
