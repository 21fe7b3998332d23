"""The warm server and its children, with no Ray in between."""

import gzip
import os
import signal
import threading
import time
from dataclasses import replace

import psutil
import pytest

from sweeper.engine.device import attempt_env
from sweeper.engine.device.attempt import Output, RunningAttempt
from sweeper.engine.device.warm import Server
from sweeper.engine.messages import Assignment
from sweeper.model import Reason, Run
from sweeper.store.attempt_context import AttemptContext
from sweeper.store.folder import AttemptDir
from sweeper.store.jsonl import write_json
from sweeper.store.placeholders import Redactor
from sweeper.trial.devices import pinned
from tests.project import wait_for

FAMILY = """
    import os, subprocess, sys, time
    def main(cfg):
        sleep = [sys.executable, "-c", "import time; time.sleep(600)"]
        plain, escaped = subprocess.Popen(sleep), subprocess.Popen(sleep, start_new_session=True)
        time.sleep(1.5)  # without Linux's help, the server has to have looked
        open("pids.tmp", "w").write(f"{os.getpid()} {plain.pid} {escaped.pid}")
        os.rename("pids.tmp", "pids")
        time.sleep(cfg.seconds)
"""


def running(project, config=None, argv=None, threads=1, **run):
    directory = AttemptDir(project.path / os.urandom(4).hex())
    write_json(directory.config, config or {})
    assignment = Assignment(Run("r", {}, {}, argv, **run), directory.path.name, threads=threads)
    places = (str(directory.path), str(project.path), str(project.path))
    context = AttemptContext(
        *places, "job:main", [], time.time(), 300, str(directory.path / "stop"), None, [], "cpu"
    )
    return RunningAttempt(assignment, context, Output([directory.output], Redactor([], project.env)))


def finish(project, server, attempt, fork=True):
    env = attempt_env.environment(project.env, attempt.assignment, attempt.context)
    argv = attempt_env.command_line(attempt.assignment, attempt.context, {"fork": fork})
    return attempt.watch(server.spawn(env, str(project.path), argv), grace_s=5)


def in_background(project, server, attempt):
    endings = []
    threading.Thread(target=lambda: endings.append(finish(project, server, attempt)), daemon=True).start()
    return lambda: wait_for(lambda: endings)[0]


def family(project):
    path = wait_for(lambda: (project.path / "pids").exists() and project.path / "pids")
    return [int(pid) for pid in path.read_text().split()]


def alive(pids):
    return [
        pid
        for pid in pids
        if pid in {p.pid for p in psutil.process_iter(["status"]) if p.info["status"] != "zombie"}
    ]


@pytest.fixture(params=["linux", "portable"])
def any_system(request, project):
    """The portable path is the one that macOS takes: no prctl, so no subreaper and no death signal."""
    if request.param == "portable":
        project.code("import psutil, sys; sys.platform = 'darwin'", "pretend_mac.py")
        project.env["PYTHONPATH"] += f":{project.path}"
        return Server(["pretend_mac"], project.env)
    return Server([], project.env)


def test_forks_are_fresh_and_can_use_cuda_threads_and_their_own_random_numbers(project):
    project.code("""
        import atexit, gzip, os, random, signal, threading, time
        import numpy, torch
        runs = []
        def main(cfg):
            global unclosed
            runs.append(1)
            unclosed = gzip.open("unclosed.gz", "wt"); unclosed.write("kept")
            atexit.register(lambda: open("atexit", "w").close())
            threading.Thread(target=lambda: (time.sleep(0.1), open("thread", "w").close())).start()
            torch.ones(500, 500) @ torch.ones(500, 500)
            return dict(runs=len(runs), bad_fork=torch.cuda._is_in_bad_fork(), threads=torch.get_num_threads(),
                        blocked=len(signal.pthread_sigmask(signal.SIG_BLOCK, [])), pid=os.getpid(),
                        server_threads=len(os.listdir(f"/proc/{os.getppid()}/task")),
                        torch=torch.rand(1), numpy=numpy.random.rand(), python=random.random())
    """)
    server = Server(["numpy.random", "torch"], project.env)
    one, two = (finish(project, server, running(project, threads=n)).status.metrics for n in (1, 2))
    assert [key for key in one if one[key] == two[key]] == ["runs", "bad_fork", "blocked", "server_threads"]
    assert (two["runs"], two["bad_fork"], two["blocked"], two["server_threads"]) == (1, False, 0, 1)
    assert (one["threads"], two["threads"]) == (1, 2)
    assert gzip.decompress((project.path / "unclosed.gz").read_bytes()) == b"kept"
    assert (project.path / "atexit").exists() and (project.path / "thread").exists()


def test_forking_can_be_turned_off(project):
    project.code("import sys\ndef main(cfg): return {'warm': 'colorsys' in sys.modules}")
    server = Server(["colorsys"], project.env)
    warm = [finish(project, server, running(project), fork).status.metrics["warm"] for fork in (True, False)]
    assert warm == [True, False]


def test_variables_that_a_preloaded_library_sets_reach_the_run(project):
    project.code("import os; os.environ['KMP_SOMETHING'] = 'set'", "library.py")
    project.code("import os\ndef main(cfg): return {'seen': os.environ.get('KMP_SOMETHING')}")
    project.env["PYTHONPATH"] += f":{project.path}"
    assert finish(project, Server(["library"], project.env), running(project)).status.metrics == {
        "seen": "set"
    }


def test_subprocesses_end_with_their_run(project, any_system):
    project.code(FAMILY)
    assert finish(project, any_system, running(project, {"seconds": 0})).reason is Reason.DONE
    wait_for(lambda: not alive(family(project)), 10)


def test_everything_ends_when_the_actor_is_gone(project, any_system):
    project.code(FAMILY)
    in_background(project, any_system, running(project, {"seconds": 600}))
    pids = family(project)
    any_system._control.close()
    wait_for(lambda: not alive(pids), 10)
    project.assert_nothing_is_left()


def test_a_killed_server_takes_its_runs_with_it_and_is_replaced(project):
    project.code(FAMILY)
    server = Server([], project.env)
    ending = in_background(project, server, running(project, {"seconds": 600}))
    pids = family(project)
    psutil.Process(pids[0]).parent().kill()
    assert ending().reason is Reason.NODE_LOST
    wait_for(lambda: not alive(pids), 10)
    assert finish(project, server, running(project, argv=("true",))).reason is Reason.DONE


@pytest.mark.parametrize("argv", [None, ("python3", "-c", "import job; job.main(None)")])
def test_a_run_that_answers_sigterm_by_ending_cleanly_is_not_done(project, argv):
    project.code("""
        import signal, time
        def main(cfg):
            told = []
            signal.signal(signal.SIGTERM, lambda *_: told.append(1))
            open("ready", "w").close()
            while not told:
                time.sleep(0.01)
    """)
    attempt = running(project, argv=argv)
    ending = in_background(project, Server([], project.env), attempt)
    wait_for((project.path / "ready").exists)
    attempt.stop(Reason.STOPPED, 60)
    assert ending().reason is Reason.STOPPED
    assert not attempt.progress().returned


def test_a_stop_that_comes_as_the_run_is_forked_is_not_lost(project):
    project.code(
        "import os, time; os.register_at_fork(after_in_child=lambda: time.sleep(0.3))", "slow_fork.py"
    )
    project.env["PYTHONPATH"] += f":{project.path}"
    attempt = running(project, argv=("sleep", "600"))
    attempt.stop(Reason.STOPPED, 10)
    assert finish(project, Server(["slow_fork"], project.env), attempt).reason is Reason.STOPPED
    assert attempt.child.exit.status == -signal.SIGTERM


def test_a_step_that_outlasts_the_grace_is_killed(project):
    project.code("import sweeper, time\ndef main(cfg):\n    for _ in sweeper.steps(2, s={}): time.sleep(600)")
    attempt = running(project)
    ending = in_background(project, Server([], project.env), attempt)
    wait_for(lambda: attempt.progress().resumable)
    attempt.stop(Reason.STOPPED, 0.3)
    assert ending().reason is Reason.STOPPED
    assert attempt.child.exit.status == -signal.SIGKILL


def test_a_run_that_has_returned_but_never_exits_is_killed_and_done(project, monkeypatch):
    monkeypatch.setattr("sweeper.engine.device.attempt.EXIT_S", 0.2)
    project.code(
        "import threading, time\ndef main(cfg): threading.Thread(target=time.sleep, args=[600]).start()"
    )
    attempt = running(project)
    ending = in_background(project, Server([], project.env), attempt)
    wait_for(lambda: attempt.progress().returned)
    assert ending().reason is Reason.DONE


def test_a_missing_program_and_a_timeout_are_named(project):
    server = Server([], project.env)
    missing = finish(project, server, running(project, argv=("no-such-program",)))
    assert (missing.reason, missing.output) == (
        Reason.CRASHED,
        "Cannot start no-such-program: No such file or directory\n",
    )
    slow = finish(project, server, running(project, argv=("sleep", "600"), timeout_s=0.2))
    assert (slow.reason, slow.message) == (Reason.TIMEOUT, "ran past sweeper.timeout (0.2s)")


LIBRARY = """
    import os
    MODE, EVERYTHING = os.getenv("LIBRARY_MODE"), dict(os.environ)
    OWN = os.environ.setdefault("LIBRARY_OWN", "default")
    LOADED_IN = os.getpid()
"""
SEES = """
def main(cfg):
    {inside}
    import library
    return dict(mode=library.MODE, own=library.OWN, forked=library.LOADED_IN != os.getpid())
"""


def with_library(project, top="", inside="pass"):
    project.code(LIBRARY, "library.py")
    project.code("import os\nos.environ.update(LIBRARY_MODE='set')", "settings.py")
    project.code(f"import os\n{top}\n{SEES.format(inside=inside)}")
    project.env["PYTHONPATH"] += f":{project.path}"
    return Server(["library"], project.env)


@pytest.mark.parametrize(
    ("top", "inside", "mode", "own", "forked"),
    [
        ("os.environ['LIBRARY_MODE'] = 'set'\nimport library", "pass", "set", "default", False),
        ("import settings, library", "pass", "set", "default", False),
        ("", "os.chdir('/'); os.environ.setdefault('LIBRARY_MODE', 'set')", "set", "default", False),
        ("os.environ.setdefault('LIBRARY_OWN', 'mine')", "pass", None, "mine", False),
        (
            "if 'LIBRARY_OWN' not in os.environ: os.environ['LIBRARY_OWN'] = 'mine'",
            "pass",
            None,
            "mine",
            False,
        ),
        ("import library, settings", "pass", None, "default", True),
        ("", "import library; os.environ['LIBRARY_MODE'] = 'late'", None, "default", True),
        ("os.environ.update(UNRELATED='1', PATH='/bin')", "pass", None, "default", True),
    ],
)
def test_a_fork_sees_variables_as_a_fresh_process_does(project, top, inside, mode, own, forked):
    seen = finish(project, with_library(project, top, inside), running(project)).status.metrics
    assert seen == {"mode": mode, "own": own, "forked": forked}


def test_a_library_sees_the_runs_own_variables(project):
    attempt = running(project, env={"LIBRARY_MODE": "own"})
    assert finish(project, with_library(project), attempt).status.metrics["mode"] == "own"


def test_only_the_first_run_begins_twice(project):
    server = with_library(project, "open('begun', 'a').write('x')\nimport settings")
    for attempt in (running(project), running(project)):
        attempt.context = replace(attempt.context, stop_file=str(project.path / "stop"))
        assert finish(project, server, attempt).status.metrics["mode"] == "set"
    assert (project.path / "begun").read_text() == "xxx"


def test_a_run_that_has_logged_does_not_begin_again(project):
    server = with_library(project, "import sweeper", "sweeper.log(loss=1); import settings")
    attempt = running(project)
    assert finish(project, server, attempt).status.metrics["forked"]
    assert "library reads LIBRARY_MODE as it loads" in attempt.context.attempt.output.read_text()


def test_numpys_compiled_code_sees_a_variable_that_is_set_before_its_import(project):
    project.code("""
        import os
        os.environ["OMP_NUM_THREADS"] = "1"
        import numpy, threadpoolctl
        def main(cfg): return {"threads": threadpoolctl.threadpool_info()[0]["num_threads"]}
    """)
    ending = finish(project, Server(["numpy"], project.env), running(project, threads=2))
    assert ending.status.metrics == {"threads": 1}


ON_GPUS = """
    import ctypes, os, subprocess, sys
    def main(cfg=None):
        {change}
        getenv = ctypes.CDLL(None).getenv
        getenv.restype = ctypes.c_char_p
        child = subprocess.check_output(["printenv", "CUDA_VISIBLE_DEVICES"], text=True).strip()
        with open("seen", "w") as file:
            print(getenv(b"CUDA_VISIBLE_DEVICES").decode(), child, sep="|", end="", file=file)
    if __name__ == "__main__":
        main()
"""


@pytest.mark.parametrize(
    ("change", "argv", "seen"),
    [
        ("os.environ['CUDA_VISIBLE_DEVICES'] = '0'", None, "3"),
        ("os.putenv('CUDA_VISIBLE_DEVICES', '0,1')", None, "3"),
        ("del os.environ['CUDA_VISIBLE_DEVICES']", None, "3"),
        ("os.environ['CUDA_VISIBLE_DEVICES'] = '-1'", None, "-1"),
        ("os.environ.update(CUDA_VISIBLE_DEVICES='')", ("python", "job.py"), ""),
        ("os.environ.update(CUDA_VISIBLE_DEVICES='7')", ("python", "job.py"), "3"),
        ("pass", ("env", "CUDA_VISIBLE_DEVICES=0", "python", "job.py"), "3"),
        ("pass", ("sh", "-c", "export CUDA_VISIBLE_DEVICES=1; python job.py"), "3"),
    ],
)
def test_a_run_stays_on_the_gpu_that_it_was_given(project, change, argv, seen):
    project.code(ON_GPUS.format(change=change))
    attempt = running(project, argv=argv)
    attempt.assignment = replace(attempt.assignment, gpus=["3"])
    attempt.context = replace(attempt.context, device="cuda")
    assert finish(project, Server([], project.env), attempt).reason is Reason.DONE
    assert (project.path / "seen").read_text() == f"{seen}|{seen}"


@pytest.mark.parametrize(
    ("asked", "given", "rank", "got"),
    [
        ("0,1", "4,5", None, "4,5"),
        ("1", "4,5", None, "5"),
        ("5", "4,5", "1", "5"),
        ("6, 7", "4,5", None, "4,5"),
        ("1", "1,2", "1", "2"),
        ("1", "1,2", "0", "1"),
        ("0", "GPU-ab", None, "GPU-ab"),
        ("0", "", None, ""),
    ],
)
def test_the_gpus_that_code_asks_for_stand_for_its_own(asked, given, rank, got):
    assert pinned(asked, given, rank) == got == pinned(got, given, rank)


def test_a_run_with_several_threads_keeps_its_fork(project):
    project.code("import sys\ndef main(cfg): return {'warm': 'colorsys' in sys.modules}")
    server = Server(["numpy", "colorsys"], project.env)
    assert finish(project, server, running(project, threads=2)).status.metrics["warm"]
