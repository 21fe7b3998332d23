"""What the laptop does for a fleet between its reviews."""

from types import SimpleNamespace
from unittest.mock import MagicMock, Mock

from sweeper.backends.cloud.fleet import FleetManager
from sweeper.offer import Fleet
from sweeper.settings.cloud import Cloud
from tests.cloud.folder_provider import offer

SWEEP = SimpleNamespace(settings=SimpleNamespace(cloud=Cloud(max_leases=2)))


def test_leases_that_could_not_be_published_are_tried_again_after_a_pause():
    bucket, laptop, listener = Mock(), MagicMock(), Mock()
    bucket.publish.side_effect = [OSError("away"), OSError("away"), None]
    laptop.fleet_leases.return_value = [SimpleNamespace(id="a", rented=1.0, released=None)]
    manager, tries = FleetManager(SWEEP, bucket, Mock(), listener, None, laptop), []
    for now in (0, 1, 30, 60, 90):
        laptop.monotonic.return_value = now
        manager.step([])
        tries.append(bucket.publish.call_count)
    assert tries == [1, 1, 2, 3, 3] and listener.warn.call_count == 1


def test_a_planned_machine_that_is_gone_gives_way_to_its_like_before_a_cheaper_one():
    planned = offer(instance="planned", card="H100", gpus=2)
    spares = [
        offer(instance=f"{gpus} {card}", card=card, gpus=gpus) for card in ("A10", "H100") for gpus in (1, 2)
    ]
    manager = FleetManager(SWEEP, Mock(), machines := Mock(), Mock(), None, Mock())
    manager._order = Mock()
    manager.rent(Fleet(**vars(planned), leases=(planned,)), spares)
    tried = [one.instance for one in machines.rent.call_args.args[0]]
    assert tried == ["planned", "2 H100", "1 H100", "1 A10", "2 A10"]
