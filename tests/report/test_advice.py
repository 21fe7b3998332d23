"""Each line of advice and its silence, and the estimate beside the actual."""

import time
from dataclasses import asdict, replace

import pytest

from sweeper.model import GIB, Reason
from sweeper.offers import work
from sweeper.report import advice
from sweeper.report.estimates import EstimateCheck, comparisons
from sweeper.report.write import write_report
from sweeper.store import grids, jsonl, leases
from sweeper.store.journal import Journal
from sweeper.store.results import Results
from tests.cloud.folder_provider import offer
from tests.folders import Writer

WELL = {"gpu_use": 0.95, "peak_gpu_bytes": 16 * GIB, "cpu_seconds": 600}


def sweep(path, spans, gpus=("0",), lease=None, **options):
    """`spans` are each run's start, end and GPUs. With `lease`, the machine was rented from -60 s."""
    ending = WELL | {key: options.pop(key) for key in (*WELL, "reason") if key in options}
    writer = Writer(path / "s", [{"x": n} for n in range(len(spans))], gpus, t0=time.time() - 1e5, **options)
    if lease is not None:
        rent(writer, **{"end": max(end for _, end, _ in spans)} | lease)
    for run, (start, end, cards) in zip(writer.runs, spans, strict=True):
        writer.attempt(run, [], start, end, list(cards), **ending)
    return Results(writer.finish(at=max(end for _, end, _ in spans)))


def rent(writer, end, start=-60, waiting=False, **estimate):
    terms = {"limit": 1e12, "boot_by": 0, "setup_s": 0, "results": "laptop", "checkpoints_every_s": 0}
    log = jsonl.Appender(writer.folder.lease("paid"))
    log.append({"event": "ordered", "t": writer.t0 + start, "offer": asdict(offer(**estimate)), **terms})
    log.append({"event": "rented", "t": writer.t0 + start})
    log.append({"event": "released", "t": writer.t0 + end, "exact": True, "reason": "finished"})
    log.close()
    if waiting:
        leases.report(writer.folder, "paid", "waiting", why="its results are to be pulled")
    path = writer.folder.journal(writer.journal.session)
    text = path.read_text().replace('"lease":null', '"lease":"paid"')
    path.write_text(text.replace('"usd_per_hour":0.0', '"usd_per_hour":1.0'))


ONE_BY_ONE = [(1, 600, "0"), (600, 1200, "0")]
EVEN = [(1, 600, "0"), (1, 650, "1"), (600, 1200, "0"), (650, 1250, "1")]
LONG_LAST = [(1, 300, "0"), (1, 300, "1"), (300, 1501, "0")]
LONG_FIRST = [(1, 1501, "0"), (1, 300, "1")]
TWO = {"gpus": ("0", "1")}
ONE_EACH = {"resources": {"per_gpu": 1}}


@pytest.mark.parametrize(
    ("spans", "options"),
    [
        (EVEN, TWO | {"lease": {}}),
        (ONE_BY_ONE, {"gpu_use": 0.4, "cpu_seconds": 60}),  # it is not the cores that the GPU waits for
        (ONE_BY_ONE, {"peak_gpu_bytes": GIB} | ONE_EACH),  # the GPU is busy, and nobody pays for its memory
        (ONE_BY_ONE, TWO),  # nor for a GPU that is never used
        (ONE_BY_ONE, {"gpu_use": None, "peak_gpu_bytes": 0, "lease": {}}),  # the driver gives no figures
        (LONG_FIRST, TWO),  # no order would have helped
        ([(1, 3, "0"), (1, 3, "1"), (3, 6, "0")], TWO | {"gpu_use": 0.1, "usd_per_hour": 1}),  # too brief
    ],
)
def test_it_stays_quiet_when_nothing_was_wasted(tmp_path, spans, options):
    assert advice.of_sweep(sweep(tmp_path, spans, **options)) == []


@pytest.mark.parametrize(
    ("spans", "options", "evidence", "fix"),
    [
        (ONE_BY_ONE, {"gpu_use": 0.45}, "GPU use was 45% while each run kept 1.0 cores busy", "workers"),
        (ONE_BY_ONE, {"peak_gpu_bytes": 2 * GIB, "lease": {}}, "2.0 of a GPU's 24 GiB", "less memory"),
        (
            ONE_BY_ONE,
            {"peak_gpu_bytes": 2 * GIB, "gpu_use": 0.3, "cpu_seconds": 1} | ONE_EACH,
            "at 30% GPU use and 1 to a GPU",
            "per_gpu=auto",
        ),
        (LONG_LAST, TWO, "40% of the time of the 2 GPUs was idle", "Set sweeper.tflop"),
        (LONG_FIRST, TWO | {"lease": {}}, "40% of the time", "Rent less, with sweeper.cloud.max_gpus"),
        ([(a, b, "") for a, b, _ in LONG_LAST], {"gpus": ()}, "the 2 slots for runs", "sweeper.tflop"),
        (ONE_BY_ONE, {"lease": {"start": -599}}, "Set-up took 10.0 min, 33% of the paid time", "image"),
        (ONE_BY_ONE, {"lease": {"end": 4800, "waiting": True}}, "stood idle for 1.00 h", "cloud.results"),
    ],
)
def test_each_kind_of_waste_gets_one_line_with_its_evidence_and_fix(tmp_path, spans, options, evidence, fix):
    [line] = advice.of_sweep(sweep(tmp_path, spans, **options))
    assert evidence in line and fix in line


def and_at_home(results, start, end, gpus=("0",), usd_per_hour=0.0, **ending):
    """The same folder, after one more session on the user's own machine has run its first run again."""
    t0, journal = results.history.session.started, Journal(results.folder)
    journal.write("start", t=t0 + start, usd_per_hour=usd_per_hour, lease=None, cloud=None)
    cards = [{"id": gpu, "card": "NVIDIA A10", "memory_bytes": 24 * GIB} for gpu in gpus]
    machine = {"machine": "m", "host": "box", "cores": 8, "memory_bytes": GIB, "gpus": cards}
    journal.write("machine", t=t0 + start, joined=t0 + start, **machine)
    journal.write("ready", t=t0 + start, machine="m")
    attempt = {"run_id": results.runs[0].id, "name": "2-home"}
    journal.write("attempt", t=t0 + start, machine="m", gpus=["0"], **attempt)
    journal.write("end", t=t0 + end, ended=t0 + end, reason="done", state="done", **attempt | WELL | ending)
    journal.write("finish", t=t0 + end, outcome="finished", message="")
    journal.close()
    return Results(results.folder)


@pytest.mark.parametrize(("usd_per_hour", "share"), [(0.0, "33%"), (0.1, "25%")])
def test_set_up_is_a_share_of_the_time_that_was_paid_for(tmp_path, usd_per_hour, share):
    rented = sweep(tmp_path, ONE_BY_ONE, lease={"start": -599})
    [line] = advice.of_sweep(and_at_home(rented, 2000, 2590, usd_per_hour=usd_per_hour))
    assert f"Set-up took 10.0 min, {share} of the paid time" in line


def test_data_transfer_does_not_shorten_the_set_up(tmp_path):
    [line] = advice.of_sweep(sweep(tmp_path, ONE_BY_ONE, lease={"start": -599, "usd_to_start": 0.1}))
    assert "Set-up took 10.0 min, 33% of the paid time" in line


def test_a_free_gpu_that_stood_idle_wasted_no_money(tmp_path):
    rented = sweep(tmp_path, ONE_BY_ONE, lease={})
    assert advice.of_sweep(and_at_home(rented, 2000, 5000, gpus=("0", "1"))) == []


def test_only_a_paid_gpu_can_be_too_large(tmp_path):
    on_cpus = sweep(tmp_path / "a", [(1, 600, "")], gpus=(), lease={})
    assert advice.of_sweep(and_at_home(on_cpus, 2000, 5000, peak_gpu_bytes=GIB)) == []
    too_large = sweep(tmp_path / "b", ONE_BY_ONE, peak_gpu_bytes=2 * GIB, lease={})
    [line] = advice.of_sweep(and_at_home(too_large, 2000, 5000))
    assert "At most 2.0 of" in line and "may be cheaper" in line


def test_the_page_has_the_advice_and_the_estimate(tmp_path):
    lease = {"est_hours": 0.5, "est_usd": 0.5, "basis": "measured"}
    page = write_report(sweep(tmp_path, ONE_BY_ONE, gpu_use=0.45, lease=lease)).page.read_text()
    assert "<p>GPU use was 45%" in page and "actual <strong>$0.35 in 21.0 min (-30%)" in page


def test_runs_that_share_a_gpu_count_together(tmp_path):
    packed = [(1, 600, "0")] * 4
    assert advice.of_sweep(sweep(tmp_path, packed, peak_gpu_bytes=2 * GIB, lease={})) == []


@pytest.mark.parametrize("usd_per_hour", [0, 1])
@pytest.mark.parametrize(("seconds", "poor"), [(1000, False), (2400, True)])
def test_a_sweep_over_the_number_of_gpus_shows_how_it_scales(tmp_path, seconds, poor, usd_per_hour):
    writer = Writer(tmp_path / "s", [{"cards": 1}, {"cards": 4}], tuple("0123"), usd_per_hour)
    one, four = (replace(run, gpus=run.params["cards"]) for run in writer.runs)
    grids.save(writer.folder, replace(writer.sweep, runs=(one, four)))
    writer.attempt(one, [], 1, 3601, ["0"], **WELL)
    writer.attempt(four, [], 3601, 3601 + seconds, list("0123"), **WELL)
    lines = advice.of_sweep(Results(writer.finish(at=3601 + seconds)))
    assert ["cards=4 scales poorly: on 4 GPUs it is 1.5× as fast as on 1" in line for line in lines] == [
        True
    ] * poor
    assert all(("4× the cost an hour" in line) == bool(usd_per_hour) for line in lines)


@pytest.mark.parametrize(("ending", "verdict"), [(Reason.DONE, "-30%"), (Reason.CRASHED, "with failed runs")])
def test_a_lease_has_its_estimate_beside_its_bill(tmp_path, ending, verdict):
    estimate = {"est_hours": 0.5, "est_usd": 0.5, "basis": "spec"}
    assert comparisons(sweep(tmp_path, ONE_BY_ONE, lease=estimate, reason=ending)) == [
        EstimateCheck(
            "1×A10 on lambda in east",
            "$0.50 in 30.0 min (rough, from tflop)",
            f"$0.35 in 21.0 min ({verdict})",
        )
    ]


def test_a_lease_whose_controller_started_over_has_one_estimate_and_one_set_up(tmp_path):
    writer = Writer(tmp_path / "s", [{"x": 1}], t0=time.time() - 1e5)
    rent(writer, end=1200, est_hours=0.5, est_usd=0.5, basis="spec")
    first = writer.folder.journal(writer.journal.session)
    first.write_text(first.read_text().replace('"cloud":null', '"cloud":"lambda"'))
    writer.journal, t = Journal(writer.folder), writer.t0 + 600
    writer.journal.write("start", t=t, usd_per_hour=1.0, lease="paid", cloud="lambda", continues=first.stem)
    writer.journal.write(
        "machine", t=t, machine="m", host="box", cores=8, memory_bytes=GIB, gpus=[], joined=t
    )
    writer.journal.write("ready", t=t + 1, machine="m")
    results = Results(writer.finish(at=1200))
    assert [one.actual for one in comparisons(results)] == ["$0.35 in 21.0 min (-30%)"]
    assert work._setup_s([results.history], {"paid": results.leases[0]}) == {"lambda": pytest.approx(61)}


@pytest.mark.parametrize(
    ("outcome", "verdict"), [("finished", "+10%"), ("stopped", "stopped before the end")]
)
def test_your_own_machine_has_its_estimate_beside_its_time(tmp_path, outcome, verdict):
    writer = Writer(tmp_path / "s", [{"x": 1}])
    writer.journal.write("estimate", t=writer.t0, hours=2.0)
    assert comparisons(Results(writer.finish(at=7920, outcome=outcome))) == [
        EstimateCheck("this machine", "2.00 h (measured)", f"2.20 h ({verdict})")
    ]


def test_your_own_machines_time_runs_on_when_its_controller_starts_over(tmp_path):
    writer = Writer(tmp_path / "s", [{"x": 1}])
    writer.journal.write("estimate", t=writer.t0, hours=2.0)
    where = {"usd_per_hour": 0.0, "lease": None, "cloud": None, "continues": writer.journal.session}
    writer.journal = Journal(writer.folder)
    writer.journal.write("start", t=writer.t0 + 7000, **where)
    assert comparisons(Results(writer.finish(at=7920))) == [
        EstimateCheck("this machine", "2.00 h (measured)", "2.20 h (+10%)")
    ]


def test_with_no_estimate_there_is_no_comparison(tmp_path):
    assert comparisons(sweep(tmp_path, ONE_BY_ONE, lease={})) == []
