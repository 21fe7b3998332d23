"""Runs one attempt at an `entry`: calls the user's function, and records how it ended."""

import faulthandler
import importlib.util
import json
import os
import signal
import sys
import traceback
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from sweeper.store.attempt_context import AttemptContext
from sweeper.store.placeholders import fill
from sweeper.trial import entry, mps_client, stack, wandb_bridge, writes
from sweeper.trial.loop import Stopped
from sweeper.trial.recorder import Recorder, current, recorders

_BEGUN = "SWEEPER_ATTEMPT_BEGUN"


def main() -> int:
    # Lightning starts each further rank by running `__main__` again, which must be this module and not the server.
    sys.modules["__main__"].__spec__ = importlib.util.find_spec("sweeper.trial.child")
    further_rank = os.environ.get(_BEGUN) == os.environ["SWEEPER_ATTEMPT_DIR"]
    os.environ[_BEGUN] = os.environ["SWEEPER_ATTEMPT_DIR"]
    if further_rank:  # so that it records nothing, even before it joins its group or after it leaves
        os.environ.setdefault("RANK", os.environ.get("LOCAL_RANK", "1"))
    context = current().context
    assert context and context.entry, "only the engine starts this"
    faulthandler.enable()
    mps_client.install()
    sys.path.insert(0, context.root)
    sys.argv = [context.entry]
    pid = os.getpid()
    try:
        configs = [_config(member) for member in context.members]
        if context.prepare:
            entry.find(context.entry, context.root)([entry.as_dictconfig(one) for one in configs[0]])
            result = None
        else:
            wandb_bridge.install()
            writes.install()
            result = entry.call(context, configs)
        results = [result] * len(configs)
        if context.stack and result is not None:
            results = stack.split(result, len(configs), "the result")
        for recorder, own in zip(recorders(), results, strict=True):
            with suppress(RuntimeError):
                recorder.report_gpu()
            if _cut_short(context):
                recorder.write(stopped=True)
            elif os.getpid() == pid and not current().stopped:
                recorder.write(durable=True, returned=_final_metrics(own, recorder, context))
    except Stopped as stopped:
        return int(stopped.code or 0)
    except BaseException as error:
        if isinstance(error, SystemExit):
            error.args = (f"the run called exit({error.code!r}). It counts as done only when it returns",)
        _print_traceback(error)
        for recorder in recorders():
            with suppress(OSError, RuntimeError):
                recorder.raised(error)
                recorder.report_gpu()
        return 1
    return 0


def _config(context: AttemptContext) -> Any:
    stored = json.loads(context.attempt.config.read_text())
    return fill(stored, context.run_dir, context.root, context.secrets, os.environ)


def _cut_short(context: AttemptContext) -> bool:
    """Say whether the run may have caught our SIGTERM and returned early, which does not count as finishing."""
    return (
        os.path.exists(f"{context.stop_file}.signalled")
        and signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
    )


def _final_metrics(result: Any, recorder: Recorder, context: AttemptContext) -> dict[str, Any]:
    if not isinstance(result, Mapping):
        # A number is named after the sweep's metric, unless the run logs that itself and may mean another.
        name = context.metric if context.metric and context.metric not in recorder.latest else "result"
        result = {name: result} if hasattr(result, "__float__") else {}
    final: dict[str, Any] = {}
    for key, value in result.items():
        try:
            final |= recorder.plain({key: value})
        except TypeError:
            print(f"sweeper: the returned {key} is not a metric, and is not kept.", file=sys.stderr)
    return final


def _print_traceback(error: BaseException) -> None:
    """Print the traceback from the user's first frame on."""
    frames = error.__traceback__
    ours = (os.path.dirname(__file__), "<frozen importlib", os.path.dirname(os.__file__) + "/importlib")
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename.startswith(ours):
        frames = frames.tb_next
    traceback.print_exception(type(error), error, frames)


if __name__ == "__main__":
    sys.exit(main())
