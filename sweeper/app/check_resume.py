"""Says whether a checked run would resume after an interruption. It says yes only where it has seen why."""

import glob
import re
from dataclasses import dataclass, field
from pathlib import Path

from sweeper.app.check_files import Files
from sweeper.engine.messages import Ending
from sweeper.formatting import duration
from sweeper.model import RUN_DIR, Run, Sweep
from sweeper.report.origins import Problem, override
from sweeper.store import checkpoints, resuming, run_files
from sweeper.store.results import Results

TYPED_RUN_DIR = "${sweeper:run_dir}"
_STEPS = "for epoch in sweeper.steps(epochs, model=model, optimizer=optimizer):"
_ADD_BOTH = "add both, with its own option in place of `resume`:"
_NUMBERED_FOLDER = re.compile(r"(checkpoint|ckpt|step)[-_]?\d+")


@dataclass(frozen=True)
class Resume:
    resumes: bool | None  # None if the check cannot tell
    why: str
    problems: list[Problem] = field(default_factory=list)


def outlook(sweep: Sweep, results: Results, ending: Ending, files: Files, so_far: str) -> Resume:
    """Return the verdict. `so_far` is such as " in 30s", or empty if the run got to its end."""
    attempt, settings = results.attempt_dir(results.runs[0].attempts[-1]), sweep.settings
    is_saved = bool(checkpoints.committed([attempt]))
    if ending.status.usage.resumable or is_saved:
        if not is_saved and "Traceback (most recent call last)" in ending.output:
            text = f"Its state may be impossible to save. It ended with: {ending.output.strip().splitlines()[-1]}"
            return Resume(
                None, "it raised an error before sweeper.steps had saved its state", [Problem(text)]
            )
        why = f"sweeper.steps has its state, and saves it every {duration(settings.checkpoint_every)} and when stopped"
        return Resume(True, why + f". No save was seen{so_far}" * (not is_saved))
    if settings.resume_args:
        return _with_resume_args(sweep, results, files, so_far)
    if name := _checkpoint(files.own):
        why = f"it starts over unless its own code looks for {name}"
        if not settings.command:
            return Resume(None, why, [Problem(f"If it does not load {name} itself, loop with:", [_STEPS])])
        text = f"Nothing tells it to resume from {name}. If it must be told, {_ADD_BOTH}"
        return Resume(None, why, [Problem(text, _settings_for(name, results.runs[0].run))])
    if name := _checkpoint([*files.outside, *files.changed]):
        return Resume(None, f"{name} is outside run_dir. Have it saved there, and check again")
    if ending.status.usage.total_steps is not None and not files.own:
        text = "sweeper.steps has no state to save. Pass it what a resumed run needs:"
        return Resume(False, "it would start over", [Problem(text, [_STEPS])])
    if so_far:
        return Resume(None, f"no checkpoint was seen{so_far}, which may be too short")
    problem = Problem("If runs are long, have it save a checkpoint in run_dir, or loop with:", [_STEPS])
    if files.own or files.outside or files.changed:
        return Resume(None, "none of its files looks like a checkpoint", [problem])
    return Resume(False, "it saved nothing, so it would start over", [problem])


def _with_resume_args(sweep: Sweep, results: Results, files: Files, so_far: str) -> Resume:
    run, settings = results.runs[0].run, sweep.settings
    run_dir, saved = results.folder.run_dir(run.id), _checkpoint(files.own)
    words = resuming.resume_args(run, settings.resume_args, settings.resume_if, run_dir)
    named = [word.partition(f"{RUN_DIR}/")[2].rstrip("'\"") for word in words if f"{RUN_DIR}/" in word]
    absent = [name for name in named if not (run_dir / name).exists()]
    if words and not absent and (settings.resume_if or named or saved):
        return Resume(True, f"it would be given {' '.join(words).replace(RUN_DIR, TYPED_RUN_DIR)}")
    wanted = absent[0] if absent else settings.resume_if or "checkpoint"
    why = f"it wrote no {wanted} in run_dir{so_far}" + ", which may be too short" * bool(so_far)
    problems = []
    if saved:
        text = f"It wrote {saved}, and no {wanted}. To resume from that, {_ADD_BOTH}"
        problems.append(Problem(text, _settings_for(saved, run)))
    elif words and not settings.resume_if:
        text = "Any file in run_dir would have it told to resume, before it has a checkpoint. Name that:"
        problems.append(Problem(text, [override("resume_if", absent[0] if absent else "CHECKPOINT")]))
    elif not so_far:
        text = f"sweeper.resume_args would never be used. Have it save its checkpoint in {TYPED_RUN_DIR}."
        problems.append(Problem(text))
    return Resume(None if so_far else False, why, problems)


def _checkpoint(names: list[str]) -> str | None:
    """Return the file that most looks like the latest checkpoint, going by its name. `names` are oldest first."""
    likely = [name for name in reversed(names) if run_files.LIKE_A_CHECKPOINT.search(name)]
    return max(
        likely, key=lambda name: ("last" in name or "latest" in name, "best" not in name), default=None
    )


def _settings_for(name: str, run: Run) -> list[str]:
    """Return the overrides that resume from the newest file like this one, or from its numbered folder."""
    path, words = Path(name), run.argv or ()
    whole = path.parent if _NUMBERED_FOLDER.fullmatch(path.parent.name) else path
    value = f"{TYPED_RUN_DIR}/{_any_number(str(whole))}"
    has_keys = any("=" in word for word in words) and not any(word.startswith("--") for word in words)
    args = [f"resume={value}"] if has_keys else ["--resume", value]
    return [override("resume_args", args), override("resume_if", _any_number(name))]


def _any_number(name: str) -> str:
    """Return a glob for a path with any epoch, step, score or time in it."""
    return re.sub(r"(?<!\.h)\d+(\.\d+)*", "*", glob.escape(name))
