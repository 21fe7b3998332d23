"""What a later attempt is given, and what the user is told about it."""

import os
import shutil
from contextlib import chdir

import pytest

from sweeper.app.plan import make_plan
from sweeper.app.request import Request
from sweeper.errors import SweeperError
from sweeper.model import RUN_DIR, Run
from sweeper.store.caveats import caveats
from sweeper.store.resuming import resume_args
from tests.standins.pool import control

OWN_CHECKPOINTS = """
    cd "$SWEEPER_RUN_DIR"; echo "$*" >> calls; tries=$(wc -l < calls)
    [ $tries -ge 2 ] && touch last.pt; echo "loss: 1"; [ $tries -ge 3 ]
"""


def plan(project, *overrides):
    with chdir(project.path):
        return make_plan(Request("s.yaml", list(overrides)))


def configure(project, **settings):
    project.code(OWN_CHECKPOINTS, "t.sh")
    rest = {"args": "none", "identity": {"extend": "epochs"}, "grid": {"tag": ["a", "b"]}}
    project.config({"epochs": 2, "tag": "a"}, command=["sh", "t.sh"], **rest, **settings)


def test_resume_args_are_given_once_there_is_a_file_to_resume_from(project):
    configure(project, resume_args=["--from", "${sweeper:run_dir}/${tag}", 1], resume_if="*.pt")
    said = control(project)[1]
    for tag, run in project.by("tag").items():
        run_dir = project.folder.run_dir(run.id)
        assert (run_dir / "calls").read_text().splitlines() == ["", "", f"--from {run_dir}/{tag} 1"]
    assert "Run tag=a starts over, because its run_dir has nothing that matches *.pt." in said
    assert plan(project, "epochs=4").tally() == "0 done, 2 to resume, 0 new"
    assert plan(project, "epochs=4", "sweeper.resume_if=null").tally() == "0 done, 2 to resume, 0 new"

    configure(project)
    assert plan(project).tally() == "2 done, 0 new"
    longer = plan(project, "epochs=4")
    assert longer.tally() == "0 done, 2 to run again, 0 new"
    assert any("is run again" in note and "set sweeper.resume_args" in note for note in longer.notes)
    shutil.rmtree(project.folder.run_dir(project.by("tag")["a"].id))
    assert plan(project, "epochs=4", "tag=a").tally() == "0 done, 1 starts over, 0 new"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"resume_if": "x"}, "s.yaml: sweeper.resume_if does nothing alone"),
        ({"resume_args": "--resume"}, "sweeper.resume_args is '--resume', and should be a list"),
        ({"resume_args": ["${oc.env:MY_API_KEY}"]}, "would put a secret on a command line"),
        *(
            ({"resume_args": ["-r"], "resume_if": bad}, "not a glob within")
            for bad in ("/a", "../a", "", "a**")
        ),
    ],
)
def test_mistakes_in_resume_settings_are_named(project, monkeypatch, settings, message):
    monkeypatch.setenv("MY_API_KEY", "hunter2222hunter")
    configure(project, **settings)
    with pytest.raises(SweeperError, match=message):
        plan(project)


def test_an_entry_takes_no_resume_args(project):
    project.code("def main(cfg): pass")
    project.config(resume_args=["-r"])
    with pytest.raises(SweeperError, match="is for a command"):
        plan(project)


def test_a_run_that_is_extended_with_its_old_scheduler_is_warned_of_and_stays_marked(project):
    project.code("""
        import sweeper
        class Decay:
            def __init__(self, horizon): self.horizon = horizon
            def state_dict(self): return vars(self)
            def load_state_dict(self, state): vars(self).update(state)
        def main(cfg):
            for _ in sweeper.steps(cfg.epochs, decay=Decay(cfg.epochs * 50)):
                sweeper.log(loss=1)
    """)
    project.config({"epochs": 4, "seed": 0}, identity={"extend": "epochs"}, grid={"seed": [0]})
    control(project)
    assert caveats(project.results()) == []
    project.config({"epochs": 12, "seed": 0}, identity={"extend": "epochs"}, grid={"seed": [0, 1]})
    assert plan(project).tally() == "0 done, 1 to resume, 1 new"
    said = control(project)[1]
    assert "Run seed=0 is extended, but `decay` was built for 4 steps, not 12." in said
    (caveat,) = caveats(project.results())
    assert "seed=0" in caveat and "seed=1" not in caveat + said


def test_a_glob_in_the_arguments_becomes_the_newest_whole_checkpoint(tmp_path):
    for age, name in enumerate(["at-9/state.json", "at-10/state.json", "at-11/weights"]):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (age, age))
    words = [f"{RUN_DIR}/at-*", f"--from={RUN_DIR}/at-*/state.json", f"{RUN_DIR}/other-*", "at-*"]
    assert resume_args(Run("r", {}, {}), words, "at-*/state.json", tmp_path) == [
        f"{RUN_DIR}/at-10",
        f"--from={RUN_DIR}/at-10/state.json",
        *words[2:],
    ]
