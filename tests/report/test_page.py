"""The page in a real browser, with no network."""

import numpy as np
import pytest

from sweeper.report import page
from sweeper.report.figures.series import Curve
from sweeper.report.figures.view import choose
from sweeper.report.ranking.comparison import Comparison
from sweeper.report.write import write_comparison, write_report
from tests.report.sweeps import IMAGE, LINK, SCRIPT, grid, sweep, troubled

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=60_000)


@pytest.fixture
def visit(browser):
    """Opens a page, and fails the test if that page errs, asks for any other file or runs a user's text."""
    tab, problems = browser.new_page(offline=True), []
    tab.set_default_timeout(120_000)
    tab.on("pageerror", problems.append)
    tab.on("console", lambda message: message.type == "error" and problems.append(message.text))
    tab.on("request", lambda request: "/index.html" in request.url or problems.append(request.url))

    def visit(path):
        tab.goto(path.as_uri())
        tab.wait_for_selector("body.drawn")
        return tab

    yield visit
    assert tab.evaluate("window.ran") is None
    tab.close()
    assert problems == []


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    return write_report(troubled(tmp_path_factory.mktemp("troubled"))).page


def test_the_page_tells_what_happened_and_text_stays_text(visit, report):
    tab = visit(report)
    assert tab.inner_text("h1") == SCRIPT
    rehearsal, stopped, mixed, nan = tab.locator(".notice").all_inner_texts()
    assert nan.startswith("loss is NaN in 1 run: width=1 ") and nan.endswith(f"{SCRIPT} seed=0.")
    assert "rehearsal" in rehearsal
    assert "10 done, 1 failed, 1 waiting" in stopped
    assert "versions of the code that differ in b.py." in mixed
    assert " ".join(tab.inner_text("#best .params").split()) == f"width 16 {IMAGE} {SCRIPT}"
    assert tab.inner_text("#best .value") == "0.088 ± 0.035"
    assert tab.inner_text("#failures pre").split("\n")[-3:] == ["line 98", "99%", SCRIPT]
    assert tab.locator(".bill .number").all_inner_texts() == ["$1.50", "$0.00", "$0.15", "$0.00", "$1.65"]
    assert tab.locator("#figure .point").count() == 6
    assert tab.locator("#heat image").count() == 2
    assert tab.locator("#timeline .point").count() == 11

    assert tab.locator("#parallel .trace").count() == 5
    assert LINK in tab.locator("#parallel .annotation").all_text_contents()
    assert "and the best's differ in code or seeds" in tab.inner_text("#verdict")

    tab.select_option("#over", label="seconds of running")
    expect(tab.locator("#curves .xtitle")).to_have_text("seconds of running")
    assert tab.evaluate("byId('curve-plot').data[0].x.at(-1)") == 0.09
    tab.select_option("#metric", index=1)
    expect(tab.locator("#curves .ytitle")).to_have_text(IMAGE + "!")
    tab.locator("#figure .point").last.hover(force=True)
    expect(tab.locator("#figure .hovertext")).to_contain_text(LINK)
    assert tab.locator("img, svg a").count() == 0

    tab.set_viewport_size({"width": 380, "height": 700})
    expect(tab.locator("#curves .main-svg").first).to_have_attribute("width", "356")
    assert tab.evaluate("document.querySelector('#best').getBoundingClientRect().right") <= 380


def test_tables_sort_and_curves_filter_and_zoom(visit, report):
    tab = visit(report)
    tab.click("#tables summary")
    for arrow in (sorted, lambda values: sorted(values, reverse=True)):
        tab.locator("#runs").get_by_role("button", name="loss").click()
        column = tab.locator("#runs td:nth-child(6)").all_inner_texts()
        assert sorted(column[-3:]) == ["NaN", "–", "–"]
        assert list(map(float, column[:-3])) == arrow(map(float, column[:-3]))

    tab.fill("#filter", "loss<0.5")
    expect(tab.locator("#shown")).to_contain_text("loss is neither")
    counts = {"width=1": 4, "width>1": 7, "width=1,16 seed=0": 4, "width!=16": 8, "FAILED": 1, "nothing": 0}
    for query, count in (
        counts | {"width=1 width=4": 8, "state=done": 10, "done failed": 11, "": 11}
    ).items():
        tab.fill("#filter", query)
        expect(tab.locator("#shown")).to_have_text(f"{count} of 11 runs.")
        expect(tab.locator("#curves .scatterlayer .trace")).to_have_count(count)

    tab.locator("#curve-plot").scroll_into_view_if_needed()
    box = tab.locator("#curves .nsewdrag").bounding_box()
    tab.mouse.move(box["x"] + box["width"] / 3, box["y"] + 20)
    tab.mouse.down()
    tab.mouse.move(box["x"] + box["width"] * 2 / 3, box["y"] + 150, steps=4)
    tab.mouse.up()
    tab.fill("#filter", "seed=0")
    expect(tab.locator("#shown")).to_have_text("6 of 11 runs.")
    assert tab.evaluate("byId('curve-plot').layout.xaxis.range") == pytest.approx([3, 6], abs=0.1)
    tab.mouse.dblclick(box["x"] + 50, box["y"] + 50)
    expect(tab.locator("#curves .xtick").first).to_have_text("0")


@pytest.mark.slow
def test_a_comparison_has_a_working_page(visit, tmp_path):
    points = grid(width=[1, 2], seed=[0, 1, 2])
    first = sweep(tmp_path / "a", points, lambda width, seed: width + seed / 100)
    second = sweep(
        tmp_path / "b", [one | {IMAGE: SCRIPT} for one in points], lambda seed, **_: 5 + seed / 100
    )
    tab = visit(write_comparison(Comparison([first, second])).page)
    assert "is better than all of" in tab.inner_text("#verdict")
    assert tab.locator("#differing td").all_inner_texts() == ["config", IMAGE, "–", SCRIPT]
    assert (tab.locator("#figure .point").count(), tab.locator("#curves .trace").count()) == (4, 12)


def test_an_empty_sweep_has_a_working_page(visit, tmp_path):
    tab = visit(write_report(sweep(tmp_path, grid(a=[1, 2]), lambda a: None)).page)
    assert "nothing to rank" in tab.inner_text("#best")


def test_a_large_sweeps_page_is_small_and_keeps_a_spike(visit, tmp_path):
    results = sweep(tmp_path, grid(width=range(1, 65), noise=[0, 1, 2]), lambda width, noise: width)
    noise = np.random.default_rng(0)  # which compresses worst
    curves = {
        run.id: Curve(np.arange(4000), {name: noise.random(4000) for name in ("loss", *"abcd")})
        for run in results.runs
    }
    curves[results.runs[100].id].columns["loss"][2345] = 77
    view = choose(results, None, None, None)
    html = page.render(page.SweepPage(results, view.ranking, curves, view), [])
    assert len(html) < 10_000_000
    (tmp_path / "index.html").write_bytes(html)
    tab = visit(tmp_path / "index.html")
    spikes = "byId('curve-plot').data.flatMap(({x, y}) => x.filter((_, at) => y[at] === 77))"
    assert tab.evaluate(spikes) == [2345]

    around = "byId('curve-plot').data[0].x.filter((step) => step > 2300 && step < 2400).length"
    coarse = tab.evaluate(around)
    tab.evaluate("void Plotly.relayout('curve-plot', {'xaxis.range': [2300, 2400]})")
    expect(tab.locator("#curves .xtick").first).to_have_text("2300")
    tab.wait_for_function(f"() => {around} > {2 * coarse}")
    assert tab.evaluate(spikes) == [2345]


def test_smoothing_a_thinned_curve_gives_the_mean_of_all_its_values(visit, tmp_path, monkeypatch):
    monkeypatch.setattr("sweeper.report.figures.explorer._NUMBERS", 4000)
    results = sweep(tmp_path, grid(width=[1]), lambda width: width)
    spiky = np.where(np.arange(50_000) % 10, 1.0, 11.0)  # its mean is 2; that of its highs and lows is 6
    curves = {results.runs[0].id: Curve(np.arange(50_000), {"loss": spiky})}
    view = choose(results, None, None, None)
    (tmp_path / "index.html").write_bytes(
        page.render(page.SweepPage(results, view.ranking, curves, view), [])
    )
    tab = visit(tmp_path / "index.html")
    tab.fill("#smooth", "3")
    expect(tab.locator("#curves .ytitle")).to_have_text("loss, smoothed over about 1000 values")
    tab.reload()
    expect(tab.locator("#curves .ytitle")).to_have_text("loss, smoothed over about 1000 values")
    drawn = tab.evaluate("byId('curve-plot').data[0].y")
    assert len(drawn) < 1000 and drawn[-100:] == pytest.approx([2] * 100, abs=0.02)
