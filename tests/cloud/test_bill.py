"""A lease's whole bill comes out in the cost lines."""

import json
from dataclasses import asdict

import pytest

from sweeper.report.listings import cost_lines
from sweeper.store import leases
from sweeper.store.journal import Journal
from sweeper.store.results import Results
from tests.cloud.folder_provider import new_sweep, offer

T = 1_700_000_000.0


def write(path, *events):
    path.parent.mkdir(exist_ok=True)
    path.write_text(
        "".join(json.dumps({"event": name, "t": T + t, **more}) + "\n" for name, t, more in events)
    )


def lease(folder, name, *events, results="s3://b", **more):
    terms = {
        "limit": T + 36_000,
        "boot_by": T + 900,
        "setup_s": 1800,
        "checkpoints_every_s": 1,
        "results": results,
    }
    write(
        folder.lease(name), ("ordered", -5, {"folder": "", "offer": asdict(offer(**more)), **terms}), *events
    )


def released(t, exact):
    return "released", t, {"exact": exact, "reason": ""}


def test_every_second_from_renting_to_release_is_in_a_line(tmp_path):
    folder = new_sweep(tmp_path / "s")
    lease(folder, "refused", ("rented", 0, {}), ("refused", 1, {"why": "none left"}), released(9, False))
    lease(folder, "wrong-card", ("rented", 0, {}), released(50, True), usd_per_hour=3.6)
    two = {"usd_per_hour": 7.2, "machines": 2, "usd_per_gb_out": 0.1}
    lease(folder, "good", ("rented", 100, {}), ("launched", 150, {}), released(1100, True), **two)
    write(folder.lease_report("good"), ("beat", 1000, {"bytes_out": 2e9}))
    journal = Journal(folder)
    journal.write("start", t=T + 300, usd_per_hour=3.6, lease="good", cloud="aws")
    for machine, run_id, end in (("m", "a", 1000), ("n", "b", 600)):
        journal.write(
            "machine", t=T + 300, machine=machine, host="", cores=1, memory_bytes=1, gpus=[], joined=T + 300
        )
        journal.write("ready", t=T + 310, machine=machine)
        journal.write("attempt", t=T + 310, run_id=run_id, name="1", machine=machine, gpus=[])
        journal.write("end", t=T + end, ended=T + end, run_id=run_id, name="1", reason="done", state="done")
    journal.write("finish", t=T + 1000, outcome="finished", message="")

    cost = Results(folder).cost  # a machine costs $0.001 a second
    lines = {line: cost.line_usd(line) for line in cost.lines}
    expected = {
        "runs": 0.690 + 0.290,
        "setup": 0.050 + 2 * 0.210,
        "idle": 0.100 + 0.500,
        "lost": 0,
        "traffic": 0.2,
    }
    assert lines == pytest.approx(expected)
    assert sum(cost.lines.values()) == cost.bill
    assert cost.usd == pytest.approx(2.25) == leases.spent_usd(folder, T + 9999)
    assert [row[:2] for row in cost_lines(cost)][-2:] == [("Data transfer", "$0.20"), ("Total", "$2.25")]


@pytest.mark.parametrize(
    ("results", "words", "collected", "end"),
    [
        ("s3://b", [("left", 500, {})], True, 530),
        ("s3://b", [("left", 500, {}), ("beat", 600, {})], True, 630),  # it was slow to go
        ("s3://b", [("left", 500, {}), ("beat", 40_000, {})], True, 40_030),  # and overran the budget
        ("s3://b", [("beat", 500, {})], True, 860),
        ("s3://b", [("beat", 500, {})], False, 36_000),  # its later words may not have been fetched
        ("s3://b", [], True, 100 + 1800 + 360),
        ("laptop", [("beat", 500, {})], True, 36_000),  # it may have waited for us to the budget's end
    ],
)
def test_a_machine_that_nobody_saw_go_is_billed_to_the_latest_it_can_have(
    tmp_path, results, words, collected, end
):
    folder = new_sweep(tmp_path / "s")
    events = [
        ("rented", 0, {}),
        ("launched", 100, {}),
        released(50_000, False),
        *[("collected", 0, {})] * collected,
    ]
    lease(folder, "one", *events, results=results, usd_per_hour=3600)
    write(folder.lease_report("one"), *words)
    assert Results(folder).cost.usd == pytest.approx(end)
