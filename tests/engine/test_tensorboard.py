import time

import psutil
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from sweeper.metrics.rows import Subject
from sweeper.metrics.tensorboard import Events
from sweeper.store.folder import Folder
from sweeper.store.jsonl import Follower
from sweeper.store.series import curves
from tests.standins.pool import control

SCRIPT = """
    import os, pathlib, sys, time
    sys.modules.update(torch=None, boto3=None)  # tensorboardX would take seconds to import them
    import tensorboardX.event_file_writer as files
    from tensorboardX import SummaryWriter

    files.time = type("Clock", (), {"time": lambda: 1e9 + time.monotonic() % 1})  # all start in one second
    gain, saved = int(sys.argv[1][-1]), pathlib.Path(os.environ["SWEEPER_RUN_DIR"], "saved")
    first = 2 if saved.exists() else 0
    with SummaryWriter("tb") as train, SummaryWriter("tb/val") as val:
        train.add_scalar("hp_metric", -1, 0)
        for epoch in range(first, 3 if gain == 2 and not first else 4):
            train.add_scalar("reward", gain * epoch + 0.1, 10 * epoch)
            val.add_scalar("reward", epoch, 10 * epoch)
            train.add_text("note", "no number", 10 * epoch)
            print("SPS: 170 gap:", gain)
    saved.touch()
    sys.exit(gain == 2 and not first)
"""


def test_runs_that_share_a_log_folder_each_get_their_own_whole_curve(project):
    project.code(SCRIPT)
    project.config(command=["python", "job.py"], grid={"gain": [1, 2]}, metric={"name": "gap"})
    control(project)
    results = project.results()
    assert len(list(project.path.glob("tb/*tfevents*"))) == 3
    for gain, run in project.by("gain").items():
        assert run.metrics == {"reward": 3 * gain + 0.1, "val/reward": 3, "gap": gain}
        assert {step: row["reward"] for step, row in results.curve(run).items() if "reward" in row} == {
            10 * epoch: gain * epoch + 0.1 for epoch in range(4)
        }


def test_the_writer_that_torch_uses_is_read_too(project):
    project.code("""
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        def main(cfg):
            writer = EventFileWriter("runs")
            writer.add_event(Event(step=7, summary={"value": [{"tag": "eval/loss", "simple_value": 0.3}]}))
            writer.close()
    """)
    project.config()
    control(project)
    assert [(run.step, run.metrics) for run in project.results().runs] == [(7, {"eval/loss": 0.3})]


def test_an_open_file_of_another_writer_is_read_up_to_its_torn_end(tmp_path):
    folder = Folder(tmp_path)
    attempt = folder.attempt("r", "1")
    events = Events(Subject(attempt, attempt))
    own, others = (RecordWriter((tmp_path / f"events.out.tfevents.{name}").open("wb")) for name in "ab")
    scalar, vector = {"dtype": 1, "tensor_content": b"\0\0\0\x3f"}, {"dtype": 1, "float_val": [1, 2]}
    values = [{"tag": "loss", "tensor": scalar}, {"tag": "many", "tensor": vector}]
    own.write(b"\xff damaged")
    own.write(Event(step=3, summary={"value": values}).SerializeToString())
    others.write(Event(step=4, summary={"value": values}).SerializeToString())
    own.flush()
    others.close()
    with open(tmp_path / "events.out.tfevents.a", "ab") as file:
        file.write(b"\x20\0\0\0\0\0\0\0torn")
    events.search([psutil.Process()])
    events.close(finished=True)
    own.close()
    assert curves.table(folder, "r", ["1"]).rows() == {3: {"loss": 0.5}}


def test_rows_that_are_read_together_keep_the_times_at_which_they_were_logged(tmp_path):
    attempt, started = Folder(tmp_path).attempt("r", "1"), time.time() - 100
    events = Events(Subject(attempt, attempt, clock=lambda: time.time() - started))
    writer = RecordWriter((tmp_path / "events.out.tfevents.a").open("wb"))
    for step, wall_time in enumerate((started + 10, started + 30, started + 1e6)):
        values = [{"tag": "loss", "simple_value": 1}]
        writer.write(Event(step=step, wall_time=wall_time, summary={"value": values}).SerializeToString())
    writer.flush()
    events.search([psutil.Process()])
    events.close(finished=True)
    writer.close()
    first, second, future = (line["t"] for line in Follower(attempt.tensorboard).read())
    assert (round(first), round(second)) == (10, 30) and 100 <= future <= time.time() - started + 1
