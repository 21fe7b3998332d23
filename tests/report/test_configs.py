"""The table of configs, in all its forms."""

import io
import shutil
import subprocess
from dataclasses import replace

import pandas as pd
import pytest
from markdown_it import MarkdownIt  # Rich depends on it.

import sweeper
from sweeper.model import RUN_DIR, Reason
from sweeper.report.page import Page
from sweeper.report.paper import paper_table
from sweeper.report.ranking.evidence import weigh
from sweeper.report.ranking.leaderboard import ranked
from sweeper.report.tables import configs_table
from sweeper.store import grids
from sweeper.store.results import Results
from tests.folders import Writer
from tests.report.sweeps import NAN, SCRIPT, grid, sweep

TEXTS = ["[1cm]", "*", r"\input{x} & 5% $a^b_c$ #~", "a|b <i> `c` **d** _e_ [f](g)", 'é β 名 -- "q"', SCRIPT]


def paper(results):
    return paper_table(results, ranked(results), "")


@pytest.fixture
def results(tmp_path):
    finals = {
        0.1: [0.30, 0.31, 0.32],
        0.2: [0.30, 0.33, 0.36],
        0.3: [0.9, 0.91, Reason.CRASHED],
        9: [NAN] * 3,
    }
    return sweep(
        tmp_path, grid(lr=finals, seed=range(3)), lambda lr, seed: finals[lr][seed], usd_per_hour=3600
    )


def test_the_summary_has_a_row_for_each_config_and_is_the_csv(results):
    summary = sweeper.load(results.folder.path).summary()
    assert list(summary.columns) == [
        *("rank", "lr", "runs", "steps", "loss", "loss_std"),
        *("ci_low", "ci_high", "versus_best", "cost_usd", "note"),
    ]
    assert list(summary.iloc[0])[:8] == pytest.approx([1, 0.1, 3, 3, 0.31, 0.01, 0.28516, 0.33484], abs=1e-5)
    assert list(summary.versus_best) == ["best", "not distinguishable", "not comparable", ""]
    assert (list(summary.note), summary.cost_usd[0]) == (["", "", "1 failed", "3 NaN"], 3)
    read = pd.read_csv(io.BytesIO(configs_table(results, ranked(results)).csv()))
    pd.testing.assert_frame_equal(read.fillna({"note": "", "versus_best": ""}), summary)


def test_the_users_names_displace_no_column(tmp_path):
    sweep(
        tmp_path, [{"rank": 8, "steps": 5}], lambda **_: {"loss": 1.0, "loss_std": 2.0, "runs": 3.0}, steps=1
    )
    (row,) = sweeper.load(tmp_path).summary().to_dict("records")
    names = ("rank", "config.rank", "steps", "config.steps", "runs", "metric.runs", "loss_std")
    assert [row[name] for name in names] == [1, 8, 1, 5, 1, 3, 2]


def test_the_papers_table_marks_the_best_and_those_like_it(results):
    assert paper(results).markdown().decode().splitlines()[:5] == [
        "| lr | runs | loss | 95% CI | note |",
        "| --- | --: | --: | --: | --- |",
        r"| 0.1 | 3 | **0.310 ± 0.010** | \[0.285, 0.335\] |  |",
        r"| 0.2 | 3 | 0.330 ± 0.030† | \[0.255, 0.405\] |  |",
        r"| 0.3 | 2 | 0.905 ± 0.007‡ | \[0.841, 0.969\] | 1 failed |",
    ]
    assert r"0.1 & 3 & \textbf{0.310 $\pm$ 0.010} & {[}0.285, 0.335] &  \\" in paper(results).latex().decode()


def test_text_stays_text_in_markdown(tmp_path):
    table = paper(sweep(tmp_path, grid(a_b=TEXTS), lambda a_b: 1.0 + TEXTS.index(a_b))).markdown().decode()
    tokens = MarkdownIt("js-default", {"html": True}).parse(table)
    cells = [
        [(one.type, one.content) for one in token.children] for token in tokens if token.type == "inline"
    ]
    assert cells[:-1:3] == [[("text", text)] for text in ["a_b", *TEXTS]]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex with booktabs")
def test_the_latex_table_compiles_whatever_the_text(tmp_path):
    every = [
        "".join(map(chr, range(first, first + 8))) for first in (*range(0, 0x200, 8), *range(0x390, 0x3D0, 8))
    ]
    points = grid(**{TEXTS[2]: [*TEXTS, *every, "\ud800😀"]}, seed=[0, 1])
    results = sweep(
        tmp_path / "s", points, lambda seed, **_: {"val_loss": seed - 3.0, "top_1%_acc": 1e-9}, steps=1
    )
    (tmp_path / "configs.tex").write_bytes(paper(results).latex())
    document = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{configs}\end{document}"
    (tmp_path / "paper.tex").write_text(document)
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "-no-shell-escape", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout[-2000:]
    assert "Overfull \\vbox" not in done.stdout and "(2 pages" in done.stdout


def test_a_run_extended_under_an_old_schedule_is_marked_in_every_table(tmp_path):
    writer = Writer(tmp_path, grid(a=[1, 2], seed=[0, 1]))
    for number, run in enumerate(writer.runs):
        writer.attempt(run, [{"loss": number}], old_schedule="`sched` was built for 4 steps" * (number == 0))
    results = Results(writer.finish())
    ranking, mark = ranked(results), "1 extended under an old schedule"
    assert list(sweeper.load(tmp_path).summary().note) == [mark, ""]
    assert [row[2].text for row in Page(results, ranking, {}).configs.rows] == [f"2: {mark}", "2"]
    assert mark.encode() in paper(results).latex() and mark.encode() in paper(results).markdown()
    assert weigh(ranking).verdict.endswith("make this comparison unfair.")


def test_best_gives_finished_runs_with_their_configs_and_folders(tmp_path):
    finals = [0.5, NAN, 0.7, Reason.PRUNED, 0.6]
    points = grid(**{"m.a": range(5)}, out=[f"{RUN_DIR}/x"])
    results = sweep(
        tmp_path, points, lambda **p: finals[p["m.a"]], metric={"name": "loss", "goal": "maximize"}
    )
    loaded = sweeper.load(tmp_path)
    (best,) = loaded.best()
    assert (best.id, best.metrics, best.params["m.a"]) == (results.runs[2].id, {"loss": 0.7}, 2)
    assert best.dir == tmp_path / "runs" / best.id / "files"
    assert best.config == {"m": {"a": 2}, "out": f"{best.dir}/x"}
    assert [run.metrics["loss"] for run in loaded.best(9)] == [0.7, 0.6, 0.5]
    with pytest.raises(ValueError, match="1 or more"):
        loaded.best(0)


def test_best_guesses_no_metric_where_none_is_likely(tmp_path):
    sweep(tmp_path, grid(a=[1, 2]), lambda a: {"foo": a, "bar": -a}, steps=1)
    with pytest.raises(ValueError, match="one of: foo, bar"):
        sweeper.load(tmp_path).best()


@pytest.mark.parametrize(
    ("settings", "identity", "column", "values"),
    [
        ({"identity": {"version": 2}}, {}, "sweeper.identity.version", [2, 1]),
        ({"entry": "other:main"}, {}, "sweeper.entry", ["other:main", "train:main"]),
        ({}, {"files": {"base.json": "abc"}}, "sweeper.identity.files", ["abc", ""]),
    ],
)
def test_under_all_what_else_is_in_the_id_gets_a_column(tmp_path, settings, identity, column, values):
    sweep(tmp_path, [{"a": 1}], lambda a: 2.0)
    later = Writer(tmp_path, [{"a": 1}], **settings)
    run = replace(later.runs[0], id="f" * 12, identity=identity)
    for path in grids.paths(later.folder)[1:]:
        path.unlink()
    grids.save(later.folder, replace(later.sweep, runs=(run,)))
    later.attempt(run, [{"loss": 1.0}])
    later.finish()
    summary = sweeper.load(tmp_path, all=True).summary()
    assert list(summary.columns[:4]) == ["rank", "a", column, "runs"]
    assert list(summary[column].fillna("")) == values
