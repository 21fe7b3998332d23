"""Measure how long the report takes to write, how large its page is, and how quickly that page responds.

    python -m benchmarks.report [--runs 192] [--steps 4000] [--keep DIR]

The sweep is synthetic: noisy curves in the shape of the study's. The peer is the script that one would
otherwise write: the same curves as a DataFrame, then `plotly.express.line` of one metric, saved as HTML.
"""

import argparse
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import plotly.express as px
from playwright.sync_api import sync_playwright

import sweeper
from sweeper.model import Run, Sweep
from sweeper.report.write import write_report
from sweeper.settings import Settings
from sweeper.store import grids
from sweeper.store.folder import Folder
from sweeper.store.journal import Journal
from sweeper.store.jsonl import Appender
from sweeper.store.results import Results

NOISES = (0.0, 0.1, 0.2)
GPUS = 4


def curve(width: int, noise: float, steps: int, random: np.random.Generator) -> list[dict[str, float]]:
    capacity = np.log(width * np.arange(1, steps + 1) ** 0.5)
    train = 0.8 / (1 + np.exp(1.5 * (capacity - 3.5)))
    test = 0.1 + 0.8 * np.exp(-capacity / 2) + noise * np.exp(-((capacity - 5.5) ** 2))
    columns = {"train_error": train, "test_error": test, "train_loss": 3 * train, "test_loss": 4 * test}
    noisy = np.array(list(columns.values())).T * random.lognormal(0, 0.02, (steps, len(columns)))
    return [dict(zip(columns, row, strict=True)) | {"parameters": 2700 * width**2} for row in noisy.tolist()]


def synthetic_sweep(path: Path, count: int, steps: int) -> Folder:
    folder, random = Folder(path), np.random.default_rng(0)
    folder.create()
    points = [{"width": 1 + n // len(NOISES), "label_noise": NOISES[n % len(NOISES)]} for n in range(count)]
    runs = tuple(Run(f"{number:012x}", point, point) for number, point in enumerate(points))
    settings = Settings.model_validate({"entry": "train:main", "metric": {"name": "test_error"}})
    grids.save(folder, Sweep("synthetic", "sweep.yaml", path, settings, ("width", "label_noise"), runs))
    journal, start = Journal(folder), time.time() - 1e6
    gpus = [{"id": str(gpu), "card": "NVIDIA A10", "memory_bytes": 24 << 30} for gpu in range(GPUS)]
    journal.write("start", t=start, usd_per_hour=1.2, lease=None, cloud=None)
    journal.write(
        "machine", t=start, machine="m", host="box", cores=8, memory_bytes=0, gpus=gpus, joined=start
    )
    journal.write("ready", t=start + 300, machine="m")
    free = [start + 300] * (2 * GPUS)
    for run in reversed(runs):
        slot, name = int(np.argmin(free)), f"1-{journal.session[5:]}"
        journal.write("attempt", t=free[slot], run_id=run.id, name=name, machine="m", gpus=[str(slot % GPUS)])
        rows = curve(run.params["width"], run.params["label_noise"], steps, random)
        log = Appender(folder.attempt(run.id, name).metrics)
        for step, values in enumerate(rows):
            log.append({"t": step, "step": step, "values": values})
        log.close()
        free[slot] += 200 + 30 * run.params["width"]
        ending = {"reason": "done", "state": "done", "step": steps - 1, "metrics": rows[-1]}
        journal.write("end", False, t=free[slot], ended=free[slot], run_id=run.id, name=name, **ending)
    journal.write("finish", t=max(free), outcome="finished", message="")
    journal.close()
    return folder


def peer(folder: Folder) -> Path:
    page = folder.path / "peer.html"
    curves = sweeper.load(folder.path).curves()
    px.line(curves, "step", "test_error", color="run_id", render_mode="svg").write_html(page)
    return page


def browse(page: Path, drawn: str, chromium: str) -> str:
    """Return the seconds until every plot is drawn, and those that a zoom of the curves takes."""
    zoom = """async () => {
        const start = performance.now(), plot = document.querySelector("#curve-plot, .plotly-graph-div");
        // Our page draws again after a zoom, with the points that it had thinned away.
        const refined = plot.id === "curve-plot" && new Promise((done) => plot.once("plotly_react", done));
        await Plotly.relayout(plot, {"xaxis.range": [10, 90]});
        await refined;
        await new Promise((painted) => requestAnimationFrame(() => setTimeout(painted)));
        return (performance.now() - start) / 1000;
    }"""
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
        tab = playwright.chromium.launch(executable_path=chromium, args=flags).new_page(offline=True)
        tab.set_default_timeout(300_000)
        start = time.perf_counter()
        tab.goto(page.as_uri())
        tab.wait_for_selector(drawn, state="attached")
        return f"opens in {time.perf_counter() - start:.1f} s, zooms in {tab.evaluate(zoom):.2f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=192)
    parser.add_argument("--steps", type=int, default=4000)
    parser.add_argument("--keep", type=Path, help="write the sweep to this new folder, and leave it there")
    options = parser.parse_args()
    chromium = shutil.which("chromium")
    with tempfile.TemporaryDirectory() as scratch:
        folder = synthetic_sweep((options.keep or Path(scratch)).absolute(), options.runs, options.steps)
        print(f"{options.runs} runs × {options.steps} steps × 5 metrics")
        writers: list[tuple[str, Callable[[], Path], str]] = [
            ("sweeper, the whole report", lambda: write_report(Results(folder)).page, "body.drawn"),
            ("plotly.express, one metric", lambda: peer(folder), ".js-line"),
        ]
        for name, write, drawn in writers:
            start = time.perf_counter()
            page = write()
            written = f"written in {time.perf_counter() - start:.1f} s, {page.stat().st_size / 1e6:.1f} MB"
            print(
                f"{name}: {written}, {browse(page, drawn, chromium) if chromium else 'no chromium on PATH'}"
            )


if __name__ == "__main__":
    main()
