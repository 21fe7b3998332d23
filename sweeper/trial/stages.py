"""Keeps one loop's checkpoint from being restored into another.

A checkpoint is of the first loop with state that its attempt reached. A later attempt may find that stage's
output in `run_dir` and skip it, and then the first loop that it reaches is another.
"""

import ast
import linecache
import traceback
import zlib
from functools import cache
from pathlib import Path

from sweeper.store import jsonl
from sweeper.store.attempt_context import AttemptContext
from sweeper.store.checkpoints import Checkpoint

_REPEATED = 0  # the place of a call that the run may make again, as for each fold


def place(context: AttemptContext) -> int:
    """Return a checksum of the project's lines that have led to this call. Other edits leave it as it is."""
    root, ours = Path(context.root).resolve(), Path(__file__).resolve().parents[1]
    frames = [
        frame
        for frame in traceback.extract_stack()
        if frame.line
        and (path := Path(frame.filename).resolve()).is_relative_to(root)
        and not path.is_relative_to(ours)
        and "site-packages" not in path.parts
    ]
    if any(_is_in_a_loop(frame.filename, frame.lineno or 0) for frame in frames):
        return _REPEATED
    return zlib.crc32(repr([frame.line for frame in frames]).encode())


@cache
def _is_in_a_loop(file: str, line: int) -> bool:
    try:
        nodes = ast.walk(ast.parse("".join(linecache.getlines(file))))
    except SyntaxError:  # it is being edited
        return True
    for node in nodes:
        if isinstance(node, ast.For | ast.While):
            first = node.body[0].lineno
        elif isinstance(node, ast.ListComp | ast.DictComp | ast.GeneratorExp):
            first = node.lineno
        else:
            continue
        if first <= line <= (node.end_lineno or 0):
            return True
    return False


def may_be_another_loops(checkpoint: Checkpoint, here: int | None, context: AttemptContext) -> bool:
    """Say whether the loop at the place `here` may be another than a checkpoint's, if the run skips stages."""
    attempts = context.lineage[context.lineage.index(checkpoint.attempt) : -1]
    loops = [
        [
            line["place"]
            for _, line in jsonl.lines_with("place", one.metrics, 0, None)
            if line.get("place") is not None
        ]
        for one in attempts
    ]
    if not loops or not loops[0]:
        return False
    later = {one for places in loops for one in places[1:]}
    saves = (line for one in attempts for _, line in jsonl.lines_with("checkpoint", one.metrics, 0, None))
    is_over = bool(later) or any(line.get("last") for line in saves)
    return is_over and (here != loops[0][0] or here in {*later, _REPEATED})


def has_files(context: AttemptContext) -> bool:
    """Say whether `run_dir` has anything that the run could go by to skip a stage."""
    return any(path.is_file() for path in Path(context.run_dir).rglob("*"))
