"""The claim protocol, in a simulation. `python -m benchmarks.workers` plays 10,000 schedules."""

from collections import Counter

import pytest

from sweeper.engine.claiming import RunClaims
from tests.workers.simulator import StaleDisk, World

SEEDS = range(250)


def test_every_run_gets_one_result_and_every_step_counts_once(tmp_path):
    counts = Counter()
    for seed in SEEDS:
        try:
            counts += World(seed, tmp_path).play()
        except AssertionError as error:
            error.add_note(f"The seed is {seed}.")
            raise
    happened = ("kill", "pause", "stop", "redo", "takeovers of a live worker", "resumed runs")
    assert min(counts[name] for name in happened) >= 10, counts


def test_a_seed_gives_the_same_schedule(tmp_path):
    def files(seed):
        (world := World(seed, tmp_path)).play()
        return {name: [(t, text) for t, _, text in versions] for name, versions in world.files.items()}

    assert files(3) == files(3) != files(4)


class LookThenWrite(StaleDisk):
    def create(self, name, record):
        if is_free := self.read(name) is None:
            self.replace(name, record)
        return is_free


class Unfenced(RunClaims):
    def release(self, end):
        if not super().release(end):
            self._member.write(end | {"session": "as if it were the last to hold the run"})


class Hasty(RunClaims):
    def all_owners_alive(self, since):
        return True

    def _unconfirmed(self, run_id):
        return []


@pytest.mark.parametrize("fault", [{"disk": LookThenWrite}, {"claims": Unfenced}, {"claims": Hasty}])
def test_the_simulation_catches_a_broken_protocol(tmp_path, fault):
    with pytest.raises(
        AssertionError, match=r"several results|taken back|begun twice|readers differ|too many"
    ):
        for seed in SEEDS:
            World(seed, tmp_path, **fault).play()
