"""A folder that an earlier release wrote opens whole, and resumes. Never rewrite these folders: add one.

Each NAME.status.json is what that release printed for `sweeper status NAME --json`.
"""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest

import sweeper
from sweeper.app import jobs
from sweeper.app.plan import Request, make_plan
from sweeper.bench.rounds import Round
from sweeper.bench.sample import Script
from sweeper.cli.listener import Printer
from sweeper.cli.status import document
from sweeper.cli.terminal import console
from sweeper.config.expanding.axes import Axis
from sweeper.config.expanding.builder import Recipe
from sweeper.config.reading.variables import Environment
from sweeper.model import Gpu, Measurement, Run, Sweep
from sweeper.offer import Host, Offer
from sweeper.offers.work import work_left
from sweeper.report.write import write_report
from sweeper.settings.search import Distribution
from sweeper.store import checkpoints, grids, schema
from sweeper.store.folder import Folder
from sweeper.store.journal import Attempt, History, MachineSpan, Note
from sweeper.store.results import Results
from sweeper.worker import searching

KEPT = Path(__file__).with_name("format1")
# By sweep: what `plan` says of its runs, whether anything is left to run, and its curves' values.
SWEEPS = {
    "s": ("1 done, 1 failed, 1 to resume, 0 new", True, [1, 2, 3, 4, 3, 6]),
    "search": ("3 done, 0 new", False, [3.58791, 7.17582, 25.5963, 51.1926, 29.4959, 58.9918]),
    "used_up": ("2 done, 0 new", False, [5, 4]),
    "command": ("2 done, 0 new", False, [0.1, 0.05, 0.5, 0.25]),
    "lease": ("1 done, 1 to resume, 0 new", True, [1, 2, 3, 4, 3, 6]),
    "bench": ("0 done, 1 new", True, []),
}


def lay_out(project):
    for path in KEPT.iterdir():
        if path.is_dir():
            shutil.copytree(path, project / "sweeps" / path.name)
        else:
            shutil.copy(path, project)


def records(path, content):
    """Yield each record in a file's content, with the fields that the schema gives it."""
    if path.name == "sweep.json":
        yield content, schema.HEADER
    elif path.parent.name == "grids":
        yield from grid_records(content)
    elif path.name.endswith(".live.json"):
        yield content, schema.HEARTBEAT
        yield from ((gpu, schema.GPU | {"machine"}) for gpu in content["gpus"])
        yield from ((one, schema.HEARTBEAT_ATTEMPT) for one in content["attempts"].values())
    elif path.parent.name in ("journal", "leases"):
        lease = schema.LEASE_MACHINE if ".machine" in path.name else schema.LEASE
        events = schema.JOURNAL if path.parent.name == "journal" else lease
        yield content, events[content["event"]] | {"event", "t"}
        within = {"gpu": schema.GPU, "run": schema.RUN, "search": schema.PROPOSAL, "offer": schema.OFFER}
        yield from ((content[key], fields) for key, fields in within.items() if key in content)
        if "offer" in content:
            yield content["offer"]["host"], schema.HOST
    elif path.suffix == ".jsonl":
        (kind,) = content.keys() & schema.METRICS.keys()
        yield content, schema.METRICS[kind] | {kind, "t"}
    elif path.name == "environment.json":
        yield content, schema.ENVIRONMENT
    elif path.parent.name == "code":
        yield content, schema.CODE


def grid_records(grid):
    yield grid, schema.GRID | schema.GRID_PLACE
    yield from ((run, schema.RUN) for run in grid["runs"])
    settings = grid["settings"]
    sections = ("flags", "metric", "identity", "resources", "search", "early_stop", "wandb", "cloud")
    yield from ((one, set(one)) for one in (settings, *map(settings.get, sections)) if one)
    if grid["bench"]:
        yield grid["bench"], schema.BENCH
    if search := grid["recipe"]:
        recipe = search["recipe"]
        yield from ((search, schema.SEARCH), (recipe, schema.RECIPE), (recipe["world"], schema.WORLD))
        yield from ((axis, schema.AXIS) for axis in recipe["axes"])
        laws = (*search["laws"].values(), *(axis["law"] for axis in recipe["axes"]))
        yield from ((law, schema.LAW) for law in laws if law)


def add_what_a_later_release_might(sweeps):
    for path in sweeps.rglob("*.json*"):
        old, lines = path.read_text().splitlines(), []
        for content in map(json.loads, old):
            for record, fields in list(records(path, content)):
                assert record.keys() <= fields, path
                record["added_later"] = {"value": 1}
            lines.append(content)
        if path.suffix == ".jsonl":
            lines.append({"event": "added_later", "t": lines[-1]["t"], "value": 1})
        path.write_text("".join(f"{json.dumps(line)}\n" for line in lines))


def narrowed(now, then):
    """Drop the keys that JSON output has gained since."""
    if isinstance(then, dict):
        return {key: narrowed(now[key], value) for key, value in then.items()}
    return [narrowed(*pair) for pair in zip(now, then, strict=True)] if isinstance(then, list) else now


@pytest.fixture(scope="module", params=["as written", "with unknown fields and events"])
def kept(request, tmp_path_factory):
    project = tmp_path_factory.mktemp("project")
    lay_out(project)
    if request.param != "as written":
        add_what_a_later_release_might(project / "sweeps")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(project)
        yield lambda name: Folder(project / "sweeps" / name)


@pytest.mark.parametrize("name", SWEEPS)
def test_format_1_opens(kept, name):
    folder, (tally, goes_on, values) = kept(name), SWEEPS[name]
    then = json.loads((KEPT / f"{name}.status.json").read_text())
    assert narrowed(document(Results(folder), jobs.status(folder, Printer(console()))), then) == then
    curves = sweeper.load(folder.path).curves()
    assert list(curves.get("loss" if name == "command" else "total", [])) == pytest.approx(values)
    assert name in write_report(Results(folder)).page.read_text()

    plan, saved = make_plan(Request(f"{name}.yaml", local=True)), grids.load(folder)
    assert plan.tally() == tally
    assert (plan.sweep.runs, plan.sweep.settings, plan.sweep.space) == (
        saved.runs,
        saved.settings,
        saved.space,
    )
    assert work_left(plan.sweep, folder).is_over is work_left(saved, folder).is_over is not goes_on


def test_a_format_1_search_goes_on(kept):
    folder, proposed = kept("search"), []
    saved = grids.load(folder)
    search = saved.settings.search.model_copy(update={"runs": 4})
    longer = dataclasses.replace(saved, settings=saved.settings.model_copy(update={"search": search}))
    guide = searching.guide(longer, folder, lambda run, record: proposed.append(run), pytest.fail)
    run, record = guide.propose()
    assert run.id not in History(folder).attempts and 3 <= run.config["x"] <= 30
    assert (record["space"], proposed, guide.propose()) == (saved.space, [], None)


def test_a_format_1_bench_is_read(kept):
    (bench,) = kept("bench").benches()
    (played,) = (Round(**record) for record in History(bench).rounds)
    assert (played.steps, played.checkpoint_bytes, played.card) == (4, 3823, "NVIDIA A100-SXM4-40GB")
    assert [run.id for run in Script.of(grids.load(bench)).runs] == [played.run_id]
    assert work_left(grids.load(kept("bench")), kept("bench")).checkpoint_bytes == 3823


def test_a_format_1_lease_is_read(kept):
    results = Results(kept("lease"))
    refused, used = results.leases
    assert (refused.refused, refused.start) == ("sold out", None)
    assert (used.offer.host.speed, used.machine.bytes_out, used.collected) == (1.1, 2_000_000, True)
    assert used.why == "The controller died, of signal 9." and len(used.warnings) == 1
    assert results.history.session.live["attempts"][results.runs[1].id]["step"] == 1
    (saved,) = checkpoints.committed([results.attempt_dir(results.runs[1].attempts[0])])
    assert saved.step == 1 and saved.is_whole()


@pytest.mark.parametrize(
    ("kind", "stored"),
    [
        *((Sweep, schema.GRID), (Run, schema.RUN), (Gpu, schema.GPU), (Script, schema.BENCH | {"spares"})),
        *(
            (Recipe, schema.RECIPE),
            (Environment, schema.WORLD),
            (Axis, schema.AXIS),
            (Distribution, schema.LAW),
        ),
        *((Offer, schema.OFFER), (Host, schema.HOST)),
        *((Measurement, schema.JOURNAL["measured"]), (Round, schema.JOURNAL["round"])),
        (MachineSpan, schema.JOURNAL["machine"] | {"ready", "left"}),
        (Note, schema.JOURNAL["note"] | {"t", "session"}),
        (Attempt, schema.JOURNAL["attempt"] | schema.JOURNAL["end"] | {"session", "started", "retried"}),
    ],
    ids=lambda one: getattr(one, "__name__", ""),
)
def test_a_stored_dataclass_has_the_schemas_fields(kind, stored):
    """If this fails for a new field, add it to the schema. A stored field cannot be renamed or removed."""
    assert {field.name for field in dataclasses.fields(kind)} == stored


@pytest.mark.slow
def test_format_1_resumes(project):
    lay_out(project.path)
    assert "ValueError: no good" in project.sweeper("logs", "s", "x=2")
    assert "1 done, 1 failed, 1 to resume, 0 new" in project.run(status=1)
    curves = sweeper.load(project.folder.path).curves()
    assert list(curves.total) == [1, 2, 3, 4, 3, 6, 9, 12]
    resumed = project.by("x")[3].attempts[-1]
    assert '"from_step":2' in project.results().attempt_dir(resumed).metrics.read_text()


@pytest.mark.slow
def test_a_format_1_run_that_a_rented_machine_began_resumes_here(project):
    lay_out(project.path)
    project.sweeper("run", "lease.yaml", "--local")
    results = Results.open(project.path / "sweeps" / "lease")
    assert list(sweeper.load(results.folder.path).curves().total) == [1, 2, 3, 4, 3, 6, 9, 12]
    assert '"from_step":1' in results.attempt_dir(results.runs[1].attempts[-1]).metrics.read_text()
