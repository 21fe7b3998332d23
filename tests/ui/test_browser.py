"""The live page in Chromium."""

import pytest
from PIL import Image

from sweeper.store import steering
from tests.report.sweeps import IMAGE, SCRIPT, grid, troubled
from tests.ui.serving import Running, serving

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=60_000)


@pytest.fixture
def tab(browser):
    """Fails the test if the page errs, asks another host for anything, or runs a user's text."""
    tab, problems = browser.new_context(viewport={"width": 1200, "height": 1500}).new_page(), []
    tab.set_default_timeout(60_000)
    tab.on("pageerror", problems.append)
    tab.on(
        "request", lambda request: request.url.startswith("http://127.0.0.1:") or problems.append(request.url)
    )
    yield tab
    assert tab.evaluate("window.ran") is None
    tab.context.close()
    assert problems == []


def wait_for_curve(tab, run, values):
    shown = "([id, values]) => String(byId('curve-plot')?.data?.find(({meta}) => meta === id)?.y) === String(values)"
    tab.wait_for_function(shown, arg=[run.id, values])


def test_a_running_sweep_is_followed(project, tab):
    settings = {"metric": {"name": "loss"}, "usd_per_hour": 6.0}
    with Running(project.folder.path, grid(lr=[1, 2, 3]), **settings) as sweep, serving(project) as server:
        first, second, _ = sweep.runs
        sweep.log(first, loss=4.0)
        tab.goto(server.address)
        expect(tab.locator("#sweeps tr").last).to_contain_text("1 running, 2 waiting")
        tab.click("#sweeps a")
        expect(tab.locator("#figures dd")).to_have_text(["10m 00s", "about 1m 30s", "$1.00"])
        expect(tab.locator(".gpu td")).to_have_text(
            ["GPU 0", "NVIDIA A10", "87% use", "6.0 of 24 GiB", "", "1 running"]
        )
        expect(tab.locator("#best")).to_contain_text("No run has finished yet")
        sweep.log(first, loss=2.0)
        wait_for_curve(tab, first, [4, 2])
        sweep.end(first)
        expect(tab.locator("#best .value")).to_have_text("2")

        sweep.log(second, loss=1.0)
        sweep.log(second, loss=1.0)
        wait_for_curve(tab, second, [1, 1])
        line = tab.locator("#curve-plot .js-line").last.bounding_box()
        tab.mouse.click(line["x"] + line["width"] / 3, line["y"])  # far from both its points
        expect(tab.locator("#panel h2")).to_have_text("lr=2")
        expect(tab.locator("#differences tr").nth(1).locator("th, td")).to_have_text(["lr", "2", "1"])
        expect(tab.locator("#metrics tr").last.locator("th, td")).to_have_text(["loss", "1", "logged"])
        tab.click("#files summary")
        sweep.log(second, loss=0.5)
        expect(tab.locator("#log")).to_have_text("step 0 step 1 step 2")
        expect(tab.locator("#files table")).to_be_visible()

        tab.fill("#filter", "lr=2")
        tab.fill("#smooth", "0.25")
        tab.locator("#configs").get_by_role("button", name="lr").dblclick()
        tab.reload()
        expect(tab.locator("#shown")).to_have_text("1 of 2 runs.")
        wait_for_curve(tab, second, [1, 1, 5 / 7])  # (0.5 + 1/2 + 1/4) / (1 + 1/2 + 1/4)
        expect(tab.locator("#configs td:nth-child(2)")).to_have_text(["3", "2", "1"])
        expect(tab.locator("#panel h2")).to_have_text("lr=2")

        sweep.writer.journal.write("note", text="W&B workspace: https://wandb.example/a/b?nw=c")
        expect(tab.get_by_role("link", name="W&B")).to_have_attribute(
            "href", "https://wandb.example/a/b?nw=c"
        )
    expect(tab.locator("#trouble")).to_contain_text("out of date")


def test_text_stays_text_in_a_narrow_dark_window_and_redo_asks_first(project, tab):
    results = troubled(project.folder.path)
    (files := project.folder.run_dir(results.runs[5].id)).mkdir()
    (files / f"{IMAGE}.html").write_text(SCRIPT)
    Image.new("RGB", (7, 5)).save(files / "a #1.png")
    tab.set_viewport_size({"width": 380, "height": 9000})
    tab.emulate_media(color_scheme="dark")
    with serving(project, "s") as server:
        tab.goto(server.address)
        expect(tab.locator("#timeline .point")).to_have_count(11)
        assert tab.evaluate("document.documentElement.scrollWidth") == 380
        expect(tab.locator("#figure .xtitle").first).to_have_css("fill", "rgb(227, 231, 238)")
        tab.click("#failures [data-run]")
        expect(tab.locator("#log")).to_contain_text(SCRIPT)
        expect(tab.locator("img")).to_have_js_property("naturalWidth", 7)
        assert tab.evaluate("byId('panel').scrollWidth") <= 380
        tab.click("#files summary")
        with tab.expect_popup() as opened:
            tab.get_by_role("link", name=".html").click()
        expect(opened.value.locator("body")).to_have_text(SCRIPT)

        tab.get_by_role("button", name="Redo", exact=True).click()
        tab.click("#no")
        assert steering.paths(project.folder) == []
        tab.get_by_role("button", name="Redo 2 runs").click()
        tab.click("#yes")
        expect(tab.locator("#answer")).to_contain_text("Setting aside 2 runs")
        expect(tab.locator("#tally")).to_contain_text("9 done, 3 waiting")
        assert set(project.results().history.set_aside) == {run.id for run in results.runs[4:6]}


@pytest.mark.slow
def test_a_real_run_is_watched_and_stopped(project, tab):
    project.code("""
        import time, sweeper
        def main(cfg):
            for step in sweeper.steps(3000 if cfg.x else 3):
                print("at", step, flush=True)
                sweeper.log(loss=1 / (1 + step))
                time.sleep(0.1)
    """)
    project.config({"x": 0}, grid={"x": [0, 1]}, dashboard=True)
    running = project.start("run", "s.yaml")
    project.wait_until(lambda results: results.runs[0].state == "done" and results.runs[1].step)
    with serving(project, "s") as server:
        tab.goto(server.address)
        tab.wait_for_function("() => byId('curve-plot')?.data?.at(-1).y.length > 20")
        address = tab.get_by_role("link", name="dashboard").get_attribute("href")
        dashboard = tab.request.get(address, timeout=120_000)
        assert (
            dashboard.ok and tab.request.get(dashboard.url.partition("/#")[0].rstrip("/") + "/api/version").ok
        )
        tab.click("#running [data-run]")
        expect(tab.locator("#log")).to_contain_text("at 20")
        tab.get_by_role("button", name="Stop").click()
        tab.click("#yes")
        expect(tab.locator("#answer")).to_contain_text("Pruned 1 run.")
        expect(tab.locator("#tally")).to_contain_text("finished 1 done, 1 pruned")
    running.communicate()
    assert running.returncode == 0
