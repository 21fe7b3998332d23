"""How far a sweep has come, on folders written by hand."""

import pytest

from sweeper.app.progress import share_done, time_left
from sweeper.store import jsonl, lock
from sweeper.store.results import Results
from tests.folders import T0, Writer


@pytest.mark.parametrize(
    ("left", "ends", "said"),
    [
        (7260, [6000, 9000], "1h 40m to 2h 30m"),
        (5, [4.8, 5.3], "about 5s"),
        (1, [0.2, 3], "up to 3s"),
        (0.3, [0.1, 0.4], None),
        (0, None, None),
        (None, None, None),
    ],
)
def test_the_time_left_is_never_zero_while_a_run_goes_on(tmp_path, left, ends, said):
    writer = Writer(tmp_path / "s", [{"x": 1}, {"x": 2}])
    writer.attempt(writer.runs[0], [{"loss": 1.0}])
    name = writer.attempt(writer.runs[1], [], end=None).path.name
    attempts = {writer.runs[1].id: {"name": name, "step": 0, "metrics": {}, "finished": 1, "total": 2}}
    live = {"t": T0 + 9, "seconds_left": left, "seconds_left_range": ends, "attempts": attempts}
    jsonl.write_json(writer.folder.live(writer.journal.session), live)
    with lock.held(writer.folder):
        results = Results(writer.folder)
    assert (time_left(results), share_done(results)) == (said, 0.75)
