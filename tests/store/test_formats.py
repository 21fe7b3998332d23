"""A folder that an earlier release wrote opens whole, and resumes. Never rewrite these folders: add one.

Each NAME.status.json is what that release printed for `sweeper status NAME --json`. The CSV files in format2/ are the
tables that its `load` and its report gave, and write_format2.py says how those sweeps were run.
"""

import dataclasses
import json
import os
import shutil
import sys
import time
from pathlib import Path

import pandas as pd
import pytest

import sweeper
from sweeper.app import jobs
from sweeper.app.plan import make_plan
from sweeper.app.request import Request
from sweeper.bench.rounds import Round
from sweeper.bench.sample import Script
from sweeper.cli import main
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
from tests.backends.job import HELD_AT, STEPS
from tests.backends.places import JOB, Lease, Local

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


def lay_out(project, kept=KEPT):
    for path in kept.iterdir():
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
    elif path.parent.name == "requests":
        yield content, schema.REQUEST
    elif path.parent.name == "starts":
        yield content, schema.START
    elif path.name.endswith(".funds.json"):
        yield content, schema.FUNDS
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
            yield from ((one, schema.HOST) for one in [content["offer"].get("host")] if one)
        if content.get("fleet"):
            yield content["fleet"], schema.FLEET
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
        yield search.get("earlier", {}), schema.EARLIER
        yield from ((axis, schema.AXIS) for axis in recipe["axes"])
        laws = (*search["laws"].values(), *(axis["law"] for axis in recipe["axes"]))
        yield from ((law, schema.LAW) for law in laws if law)


def add_what_a_later_release_might(paths):
    for path in paths:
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
        add_what_a_later_release_might((project / "sweeps").rglob("*.json*"))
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
    assert (used.offer.host.speed, used.machine.usage.bytes_out, used.collected) == (1.1, 2_000_000, True)
    assert used.machine.why == "The controller died, of signal 9." and len(used.machine.warnings) == 1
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


FORMAT_2 = KEPT.with_name("format2")
# By sweep: the states of its runs, for x = 1, 2 and so on. `hosts` and `open_lease` stayed at format 1.
STATES = {
    "workers": ["done", "failed", "waiting", "waiting"],
    "slurm": ["done", "pruned", "done"],
    "hosts": ["done", "waiting", "waiting"],
    "fleet": ["done", "done", "waiting"],
}


def lay_out_format_2(project):
    """Lay the folders out, and return variables with which Slurm's queue is empty, whether or not there is one."""
    lay_out(project, FORMAT_2)
    for path in (project / "sweeps").rglob("*"):  # or a checkout's fresh heartbeats would seem alive
        os.utime(path, (0, time.time() - 3600))
    (stubs := project.with_name(f"{project.name}-bin")).mkdir()
    for name in ("sbatch", "squeue", "scancel", "scontrol"):
        (stubs / name).symlink_to(shutil.which("true"))
    return {"PATH": f"{stubs}{os.pathsep}{os.environ['PATH']}"}


@pytest.fixture(params=["as written", "with unknown fields and events"])
def typed(request, tmp_path, monkeypatch, capsys):
    """Lay the folders of format 2 out, and return a function that runs a command in this process."""
    (project := tmp_path / "project").mkdir()
    monkeypatch.setenv("PATH", lay_out_format_2(project)["PATH"])
    monkeypatch.chdir(project)
    if request.param != "as written":  # an attempt's logs are left alone, as the journal has their checksums
        add_what_a_later_release_might(
            [*project.glob("sweeps/*/*.json"), *project.glob("sweeps/*/*/*.json*")]
        )

    def command(*words):
        monkeypatch.setattr(sys, "argv", ["sweeper", *words])
        with pytest.raises(SystemExit) as ended:
            main()
        out, err = capsys.readouterr()
        assert ended.value.code == 0 and "damaged" not in out + err, out + err
        return out

    return command


def reported(name):
    return json.loads((FORMAT_2 / f"{name}.status.json").read_text())


def assert_same_table(now, stored, without=()):
    """The table has the columns that the release gave, with its values. A `note` may be worded otherwise."""
    then = pd.read_csv(FORMAT_2 / stored).drop(columns=["note", *without], errors="ignore")
    now = now[then.columns].replace("", float("nan")).astype(then.dtypes.to_dict())
    pd.testing.assert_frame_equal(now, then, rtol=1e-6, atol=1e-12)


@pytest.mark.parametrize("name", STATES)
def test_format_2_opens(typed, name):
    then = reported(name)
    assert [run["state"] for run in then["runs"]] == STATES[name]
    assert narrowed(json.loads(typed("status", name, "--json")), then) == then
    rows = [line.split()[:3] for line in typed("status", name).splitlines()]
    assert all([run["id"][:8], f"x={run['params']['x']}", run["state"]] in rows for run in then["runs"])
    planned = json.loads(typed("plan", f"{name}.yaml", "--local", "--json"))["runs"]
    assert [(run["id"], run["state"]) for run in planned] == [
        (run["id"], run["state"]) for run in then["runs"]
    ]

    loaded = sweeper.load(name)
    for table in ("runs", "curves", "summary"):
        assert_same_table(getattr(loaded, table)(), f"{name}.load.{table}.csv")
    typed("report", name)
    report = Path("sweeps", name, "report")
    assert name in (report / "index.html").read_text()
    for table in ("runs", "curves", "configs"):
        assert_same_table(pd.read_csv(report / f"{table}.csv"), f"{name}.report.{table}.csv")


def assert_resumes(place, name, states):
    """Only the unfinished runs are trained, from their checkpoints, and the whole curves are right."""
    xs = range(1, len(states) + 1)
    place.let_go(*xs)
    place.sweeper("run", f"{name}.yaml", "--local").ends(int("failed" in states))
    unfinished = [x for x in xs if states[x - 1] == "waiting"]
    assert sorted((word["x"], word["first_step"]) for word in place.words("held")) == [
        (x, HELD_AT) for x in unfinished
    ]
    curves = sweeper.load(place.project.path / "sweeps" / name).curves()
    for x in (x for x in xs if states[x - 1] != "failed"):
        assert list(curves[curves.x == x].total) == [x * step * (step + 1) // 2 for step in range(STEPS)]


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, states in STATES.items() if "waiting" in states])
def test_format_2_resumes_here(name, tmp_path, request):
    with Local(tmp_path, request) as place:
        lay_out_format_2(place.project.path)
        assert_resumes(place, name, STATES[name])


@pytest.mark.slow
def test_format_2_resumes_in_a_stack(tmp_path, request):
    with Local(tmp_path, request) as place:
        lay_out_format_2(place.project.path)
        place.project.code(JOB.read_text())
        with open(place.project.path / "workers.yaml", "a") as config:
            config.write("  stack: [x]\n")
        assert_resumes(place, "workers", STATES["workers"])
        runs = Results.open(place.project.path / "sweeps/workers").runs
        assert [run.attempts[-1].stacked for run in runs] == [1, 1, 2, 2]


@pytest.fixture
def laptop(request, tmp_path):
    """The laptop that rented the stored open lease, whose machine is still there and has lost its disk.

    The parameter is the seconds from now to the lease's limit, since the stored one is soon past.
    """
    with Lease(tmp_path, request) as place:
        lay_out_format_2(place.project.path)
        place.name, folder = "open_lease", place.project.path / "sweeps/open_lease"
        [lease] = reported(place.name)["leases"]
        user_dir = Path(place.rig.env["HOME"], ".sweeper")
        (user_dir / "open" / lease["id"]).mkdir(parents=True)
        (user_dir / "leases").mkdir()
        ordered, rest = (folder / f"leases/{lease['id']}.jsonl").read_text().split("\n", 1)
        ordered = json.loads(ordered) | {"limit": time.time() + request.param, "folder": str(folder)}
        for home in (folder, user_dir):  # the release keeps the same journal in both
            (home / f"leases/{lease['id']}.jsonl").write_text(f"{json.dumps(ordered)}\n{rest}")
        place.rig.add_idle_machine(lease["id"])
        yield place


@pytest.mark.slow
@pytest.mark.parametrize("laptop", [3600], indirect=True)
def test_a_stored_open_lease_opens_and_its_runs_resume_here_once_it_is_down(laptop):
    name, then = laptop.name, reported(laptop.name)
    for record in (then, *then["runs"], *then["leases"]):  # these grow for as long as it is open
        for key in ("cost_usd", "spent_usd", "seconds", "ssh"):
            record.pop(key, None)
    assert narrowed(laptop.status(), then) == then
    assert then["leases"][0]["id"] in laptop.sweeper("status", name).ends().text
    laptop.sweeper("report", name).ends()
    folder = laptop.project.path / "sweeps" / name
    for table in ("runs", "curves"):
        now = getattr(sweeper.load(folder), table)()
        assert_same_table(now, f"{name}.load.{table}.csv", without=["cost_usd"])
        now = pd.read_csv(folder / f"report/{table}.csv")
        assert_same_table(now, f"{name}.report.{table}.csv", without=["cost_usd"])
    assert laptop.in_use()
    laptop.sweeper("down", name).ends()
    assert_resumes(laptop, name, ["done", "waiting", "waiting"])


@pytest.mark.slow
@pytest.mark.parametrize("laptop", [3600, -3600], ids=["within its limit", "overdue"], indirect=True)
@pytest.mark.parametrize("which", ["open_lease", "--all"])
def test_down_releases_a_stored_open_lease(laptop, which):
    assert laptop.in_use()
    laptop.sweeper("down", which).ends()
    assert not laptop.in_use()
    status = laptop.status()
    assert [lease["released"] for lease in status["leases"]] == [True]
    assert [run["state"] for run in status["runs"]] == ["done", "waiting", "waiting"]
