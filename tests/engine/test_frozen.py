"""A run gets the frozen code or is recorded with what it got, and what the sweep writes is never served stale."""

import shutil
import subprocess
import sys
import zipfile
from contextlib import chdir

import pytest

from sweeper.app import steer
from sweeper.app.plan import make_plan
from sweeper.app.request import Request
from sweeper.errors import SweeperError
from sweeper.model import Outcome
from sweeper.report.ranking.source import code_differences
from sweeper.report.write import write_report
from tests.project import CHECKOUT
from tests.standins.pool import control

PAUSE = """
import os, time
def pause():
    os.makedirs("waits", exist_ok=True)
    while not os.path.exists("edited"):
        time.sleep(0.02)
"""
JOB = """
    import inspect, os, pathlib, subprocess, sys
    import helper, pack.part, space.part, sweeper
    from pausing import pause
    MAIN = 1

    def main(cfg=None):
        subprocess.run(["true"], check=True)  # a program that is over cannot have made the edit
        pause()
        import late
        (pathlib.Path(__file__).parent / "output").write_text("beside the code")
        values = {
            "main": MAIN, "helper": helper.V, "package": pack.part.V, "namespace": space.part.V, "late": late.f(),
            "source": int(inspect.getsource(late.f).split()[-1]),
            "child": int(subprocess.check_output([sys.executable, "-c", "import late; print(late.f())"])),
        }
        sweeper.log(values, file=__file__, cwd=os.getcwd())

    if __name__ == "__main__":
        main()
"""
EDIT = """
    sed -i.bak 's/MAIN = 1/MAIN = 22/' job.py; sed -i.bak s/1/22/ helper.py late.py
    rm -r pack space
"""


def two_runs(project, edit=None, values=None, **settings):
    """Run x=1 and then x=2. The user's `edit` comes once a run has called `pause`."""

    def user():
        if edit and (project.path / "waits").exists() and not (project.path / "edited").exists():
            subprocess.run(["sh", "-ec", f"{edit}\ntouch edited"], cwd=project.path, check=True)

    project.code(PAUSE, "pausing.py")
    project.env.pop("PYTHONDONTWRITEBYTECODE", None)
    settings = {"grid": {"x": [1, 2]}, "resources": {"cpus": 1, "per_gpu": 1}} | settings
    project.config({"x": 0} | (values or {}), **settings)
    outcome, said = control(project, gpus=1, stop_when=user)
    assert outcome is Outcome.FINISHED and {run.state for run in project.results().runs} == {"done"}, said
    return said


def results(project, name="result"):
    return [run.metrics[name] for run in project.results().runs]


def differing(project):
    return code_differences(project.results()).files


def old_code(project):
    """Return the x of each run that `redo --old-code` would take."""
    listener = type("Listener", (), {"say": staticmethod(print)})
    try:
        with chdir(project.path):
            return [run.run.params["x"] for run in steer.to_redo(project.results(), [], True, listener)]
    except SweeperError:
        return []


@pytest.fixture(autouse=True)
def one_gpu(project, tmp_path):
    (tmp_path / "claims").touch()
    project.env["STANDIN_NVML"] = str(tmp_path)


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"fork": False},
        {"command": ["python", "job.py"]},
        {"command": ["env", "PYTHONPATH=elsewhere", "python", "-m", "job"]},
        {"command": ["sh", "go.sh"]},
    ],
    ids=["forked", "unforked", "script", "module", "shell"],
)
def test_runs_keep_the_code_and_their_paths(project, how):
    for folder in ("pack", "space"):
        (project.path / folder).mkdir()
    for name in ("helper.py", "pack/__init__.py", "pack/part.py", "space/part.py"):
        project.code("V = 1\n", name)
    project.code("def f(): return 1\n", "late.py")
    project.code("python job.py && python -c 'import late'", "go.sh")
    project.code(JOB)
    said = two_runs(project, EDIT, **how)
    for run in project.results().runs:
        metrics = dict(run.metrics)
        assert (metrics.pop("file"), metrics.pop("cwd")) == (str(project.path / "job.py"), str(project.path))
        assert len(metrics) == 7 and set(metrics.values()) == {1}, metrics
    assert (project.path / "output").exists()
    assert "Run x=1 got late.py from before your edit" in said and "another version" not in said
    assert differing(project) == [] and old_code(project) == [1, 2]
    (snapshot,) = project.folder.path.glob("code/*.zip")
    assert zipfile.ZipFile(snapshot).read("helper.py") == b"V = 1\n"
    # No old bytecode is left for the user's own Python to find.
    assert (
        subprocess.check_output([sys.executable, "-c", "import late; print(late.f())"], cwd=project.path)
        == b"22\n"
    )


def test_old_code_keeps_its_path_and_no_cache_takes_it_for_the_edited_file(project):
    project.code("def f(): return 1", "kernel.py")
    project.code("""
        import joblib.func_inspect, os, pausing, warnings
        def main(cfg):
            pausing.pause()
            import kernel
            warnings.warn("this quotes its line")
            open(kernel.__file__).read()  # as for a backup
            source, path, _ = joblib.func_inspect.get_func_code(kernel.f)
            return {"seen": [source.strip(), path, os.environ["NUMBA_CACHE_DIR"].startswith(os.getcwd())]}
    """)
    two_runs(project, "echo 'def f(): return 22' > kernel.py; echo >> job.py")
    assert results(project, "seen") == [["def f(): return 1", str(project.path / "kernel.py"), False]] * 2
    assert differing(project) == []


def test_a_spawned_process_gets_the_frozen_script(project):
    project.code("""
        import multiprocessing, pausing
        def work():
            print("loss:", 1)
        if __name__ == "__main__":
            pausing.pause()
            multiprocessing.get_context("spawn").Process(target=work).start()
    """)
    two_runs(project, "sed -i.bak 's/, 1)/, 22)/' job.py", command=["python", "job.py"])
    assert results(project, "loss") == [1, 1] and differing(project) == []


@pytest.mark.parametrize(
    ("script", "losses"),
    [
        ("ln -sf v$1.py state.py; python job.py", [1, 2]),
        ("python job.py; echo 'V = 101' > state.py", [9, 101]),
        ("python -c \"import os; os.rename('v2.py', 'state.py')\"; python job.py", [2, 2]),
    ],
    ids=["a link", "after its Python", "a rename"],
)
def test_no_way_of_writing_a_module_leaves_it_stale(project, script, losses):
    for name, value in (("state.py", 9), ("v1.py", 1), ("v2.py", 2)):
        project.code(f"V = {value}", name)
    project.code(script, "go.sh")
    project.code("import state; print('loss:', state.V)")
    project.env["PYTHONPYCACHEPREFIX"] = "/dev/null"
    two_runs(project, command=["sh", "go.sh", "${x}"], args="none")
    assert results(project, "loss") == losses


def test_nothing_is_marked_where_no_run_used_an_edited_file(project):
    for name in ("prep.py", "plot.py", "scores.csv", "c1.json", "c2.json"):
        project.code("1", name)
    project.code('[ -e c2.json ] || python prep.py; python job.py $1; echo "$1" >> $2', "go.sh")
    project.code("import pausing, sys; open(f'c{sys.argv[1]}.json'); pausing.pause()")
    two_runs(project, "echo 2 > plot.py", command=["sh", "go.sh", "${x}", "scores.csv"], args="none")
    assert differing(project) == old_code(project) == []


READS = {
    "json.load(open('hard.json'))": "hard.json",
    "json.loads(importlib.resources.files('pkg').joinpath('d.json').read_text())": "pkg/d.json",
    "int(open('executed.py').read()[4:])": "executed.py",
    "importlib.import_module('linked.util').V": "{far}/util.py",
    "importlib.import_module('ignored').V": "ignored.py",
    "os.path.exists('optional.json') and json.load(open('optional.json'))": "optional.json",
    "len(os.listdir('plugins'))": "plugins/",
    "int(subprocess.check_output(['sh', 'outer.sh']))": "inner.sh",
}


def test_whatever_is_not_frozen_is_recorded_and_only_for_the_runs_that_used_it(project, tmp_path):
    far = tmp_path / "far"
    for folder in (far, project.path / "pkg", project.path / "plugins"):
        folder.mkdir()
    (project.path / "linked").symlink_to(far)
    numbers, modules = (
        ("hard.json", "pkg/d.json", "optional.json"),
        ("executed.py", "linked/util.py", "ignored.py"),
    )
    for name in (*numbers, *modules, "pkg/__init__.py", "plugins/a.py", "unused.py", "unused.sh"):
        project.code("1" if name in numbers else "V = 1", name)
    project.code("ignored.py", ".gitignore")
    project.code(". ./inner.sh", "outer.sh")
    project.code("echo 1", "inner.sh")
    project.code(f"""
        import importlib.resources, json, os, runpy, subprocess, pausing
        def main(cfg):
            values = [{", ".join(READS)}]
            pausing.pause()
            return {{"values": values}}
    """)
    edit = "sed -i.bak s/1/22/ hard.json pkg/d.json inner.sh unused.* " + " ".join(modules)
    said = two_runs(project, f"{edit}; rm optional.json; touch plugins/b.py")
    assert results(project, "values") == [[1] * 8, [22] * 5 + [False, 2, 22]]
    assert differing(project) == sorted(name.format(far=far) for name in READS.values())
    assert "Run x=2 is recorded with another version of" in said
    assert old_code(project) == [1]


def test_an_edit_marks_only_the_runs_that_used_the_file(project):
    for name in ("one.py", "two.py", "unused.py"):
        project.code("V = 1", name)
    project.code("def main(cfg): return __import__('one' if cfg.x == 1 else 'two').V")
    two_runs(project)
    project.code("V = 2", "unused.py")
    project.code("V = 2", "new.py")
    with chdir(project.path):
        assert old_code(project) == [] and make_plan(Request("s.yaml")).notes == []
    project.code("V = 2", "two.py")
    assert old_code(project) == [2]


@pytest.mark.parametrize(
    "how",
    [{"freeze": False}, {"command": ["sh", "go.sh"]}, {"command": ["make", "-s"], "args": "none"}],
    ids=["turned off", "PYTHONPATH is replaced", "make"],
)
def test_code_that_cannot_be_frozen_is_recorded(project, how):
    if "make" in how.get("command", ()) and not shutil.which("make"):
        pytest.skip("needs make")
    project.code("V = 1", "helper.py")
    project.code("""
        import helper, pausing
        def main(cfg=None):
            pausing.pause()
            print("loss:", helper.V)
        if __name__ == "__main__":
            main()
    """)
    project.code(f"export PYTHONPATH={CHECKOUT}", "env.sh")
    project.code(". ./env.sh; python job.py", "go.sh")
    (project.path / "Makefile").write_text("all:\n\tPYTHONPATH=src python job.py\n")
    said = two_runs(project, "echo 'V = 22' > helper.py", **how)
    assert results(project, "loss") == [1, 22] and differing(project) == ["helper.py"]
    assert "another version of helper.py" in said and "before your edit" not in said


@pytest.mark.parametrize(
    "how",
    [
        {"command": ["sh", "go.sh", "${x}"], "args": "none"},
        {"command": ["python", "launch.py", "${x}"], "args": "none"},
        {"entry": "launch:main"},
    ],
    ids=["a shell", "a shell under Python", "a program before an import"],
)
def test_what_a_runs_own_programs_write_is_never_stale_and_is_no_change_of_code(project, how):
    project.code("V = 9", "made.py")
    project.code("9", "made.json")
    project.code('echo "V = $1" > made.py; echo $1 > made.json', "write.sh")
    project.code(". ./write.sh; exec python job.py", "go.sh")
    project.code("import json, made; print('loss:', made.V * 10 + json.load(open('made.json')))")
    project.code(
        """
        import subprocess, sys
        def main(cfg):
            subprocess.run(["sh", "write.sh", str(cfg.x)], check=True)
            import job
        if __name__ == "__main__":
            subprocess.run(["sh", "go.sh", sys.argv[1]], check=True)
        """,
        "launch.py",
    )
    project.env["PYTHONPYCACHEPREFIX"] = "/dev/null"  # Python's own cache goes by whole seconds
    two_runs(project, **how)
    assert results(project, "loss") == [11, 22] and differing(project) == [] and old_code(project) == []


def test_what_prepare_writes_is_never_stale(project):
    (project.path / "folder").mkdir()
    for name in ("generated.py", "folder/part.py"):
        project.code("V = 1", name)
    project.code("1", "data.json")
    project.code("""
        import json, os
        def prepare(cfgs):
            os.system("echo 'V = 50' > generated.py; echo 25 > data.json")
            os.mkdir("new"), open("new/part.py", "w").write("V = 25"), os.rename("folder", "old")
            os.rename("new", "folder")
        def main(cfg):
            import generated, folder.part
            return generated.V + folder.part.V + json.load(open(cfg.data))
    """)
    two_runs(project, values={"data": "data.json"}, prepare="job:prepare")
    assert results(project) == [100, 100] and differing(project) == [] and old_code(project) == []


def test_a_file_that_a_run_writes_is_read_back_as_written(project):
    project.code("0", "base.json")
    project.code("""
        import json, subprocess, sys
        def main(cfg):
            with open("base.json", "w") as file:
                json.dump(cfg.x, file)
            return int(subprocess.check_output([sys.executable, "-c", "print(open('base.json').read())"]))
    """)
    two_runs(project, values={"base": "base.json"})
    assert results(project) == [1, 2] and differing(project) == []


def test_a_hydra_app_composes_the_config_that_was_planned(project):
    project.code(
        """
        import hydra, pausing, sweeper
        @hydra.main(config_path=".", config_name="s", version_base="1.3")
        def main(cfg):
            pausing.pause()
            sweeper.log(base=cfg.base)
        main()
        """
    )
    two_runs(
        project,
        "sed -i.bak s/planned/other/ s.yaml; echo >> job.py",
        {"base": "planned"},
        command=["python", "job.py"],
    )
    assert results(project, "base") == ["planned"] * 2 and differing(project) == []


def test_the_snapshot_holds_no_secret_and_nothing_ignored(project, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "abcdefghijklmnop")
    project.code("KEY = 'abcdefghijklmnop'", "keys.py")
    project.code("private.py\nbase.json", ".gitignore")
    for name in ("private.py", "base.json"):
        project.code("1", name)
    project.code("def main(cfg): pass")
    two_runs(project, values={"base": "base.json"})
    (snapshot,) = project.folder.path.glob("code/*.zip")
    assert zipfile.ZipFile(snapshot).namelist() == ["job.py", "pausing.py"]


def test_the_diff_holds_no_key_and_the_report_no_source(project):
    def git(*words):
        subprocess.run(
            ["git", "-c", "user.name=a", "-c", "user.email=a@b", *words], cwd=project.path, check=True
        )

    key = "hf_" + "Ab1Cd2Ef3Gh4Ij5Kl6Mn7Op8Qr9St0Uv1W"
    project.code(f"TOKEN = '{key}'", "mended.py")
    project.code("V = 0", "local.py")
    project.code("def main(cfg): pass")
    git("init", "-q"), git("add", "."), git("commit", "-qm", "first")
    project.code("TOKEN = None", "mended.py")
    project.code("V = 'stays_at_home'", "local.py")
    project.code("local.py", ".skyignore")
    project.code("def main(cfg):\n    return 1 / (cfg.x - 1)  # uncommitted_words")
    project.config({"x": 1}, retries=0)
    control(project)
    page = write_report(project.results()).page
    stored = "".join(path.read_text() for path in project.folder.path.glob("code/*.json"))
    assert "uncommitted_words" in stored and key not in stored and "stays_at_home" not in stored
    assert "ZeroDivisionError" in page.read_text() and "with uncommitted changes" in page.read_text()
    assert not any(b"uncommitted_words" in path.read_bytes() for path in page.parent.iterdir())
