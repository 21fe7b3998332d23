"""Measurements that were made with and without MPS are kept apart."""

from dataclasses import replace

from sweeper.model import GIB, Measurement
from sweeper.schedule.measurements import in_mode
from sweeper.store.folder import Folder
from sweeper.store.journal import History, Journal

TURNS = Measurement("a", "card", GIB, GIB, 1, 100, 1, 100, 95)
OVERLAPPED = replace(TURNS, busy_seconds=25, sharing_mode="mps")


def test_each_mode_gets_its_own_measurement_back_from_the_journal(tmp_path):
    journal = Journal(folder := Folder(tmp_path))
    for seen in (OVERLAPPED, TURNS):
        journal.write("measured", **vars(seen))
    journal.close()
    kept = History(folder).measurements.values()
    assert (in_mode(kept, "time"), in_mode(kept, "mps")) == ([TURNS], [OVERLAPPED])


def test_the_other_modes_time_promises_no_gain():
    assert in_mode([TURNS], "mps") == [TURNS]
    assert in_mode([OVERLAPPED], "time")[0].busy_seconds == 100
