"""Which machine of a fleet takes a run, which stays, and which is added."""

from dataclasses import replace

from sweeper.schedule.fleet import Outlook, Peer, best_change
from sweeper.schedule.membership import Membership
from sweeper.schedule.timeline import Load

HOURS = {"long": 4.0, "medium": 1.0, "short": 0.25} | {f"run {n}": 1.0 for n in range(20)}
MANY = {f"run {n}": 1.0 for n in range(20)}


def peer(name, slowness=1.0, usd=1.0, spot=False, **running):
    def load(run_id):
        return Load(*[HOURS[run_id] * 3600 * slowness] * 2)

    return Peer(name, usd, spot, 1, load, running, frozenset(running))


def reviewed(name, peers, waiting=(), are_known=True, is_unsettled=False):
    membership = Membership(name)
    membership.review(0.0, peers, dict.fromkeys(waiting, 1.0), are_known, is_unsettled)
    return membership


def test_a_slow_machine_leaves_the_long_run_to_a_fast_one_and_takes_the_rest():
    peers, waiting = [peer("fast", short=0.5), peer("slow", 3.0)], ["long", "medium"]
    slow = reviewed("slow", peers, waiting)
    assert not slow.wants("long") and slow.wants("medium")
    assert slow.may_leave(["long"]) and not slow.may_leave(waiting)
    assert reviewed("slow", peers, waiting, are_known=False).wants("long")
    assert reviewed("slow", peers[1:], waiting).wants("long")


def test_no_machine_leaves_for_one_that_may_never_be_ready():
    peers = [replace(peer("fast"), ready_in_s=60.0), peer("slow", 3.0)]
    assert reviewed("slow", peers, ["long"]).wants("long")


def test_a_machine_stays_for_a_while_if_a_run_may_return_to_the_queue():
    membership = reviewed("me", [peer("me")], is_unsettled=True)
    assert not membership.may_leave([])
    membership.review(3600.0, [peer("me")], {}, True, True)
    assert membership.may_leave([])


def change(peers, candidates, most=2, left_usd=1e3, waiting=MANY, **deadline):
    found = best_change(
        Outlook(peers, waiting), candidates, lambda all_: len(all_) <= most, left_usd, **deadline
    )
    return found and (found.add.id, found.retire and found.retire.id)


def test_a_slow_machine_is_replaced_only_if_that_clearly_pays():
    assert change([peer("a", medium=1.0), peer("b", 3.0)], [peer("new")]) == ("new", "b")
    assert change([peer("a", medium=1.0), peer("b", 1.1)], [peer("new")]) is None


def test_the_last_machine_is_not_stopped_for_a_successor_that_may_never_come():
    assert change([peer("slow", 3.0, long=1.0)], [peer("fast")], waiting={}) is None


def test_a_fleet_that_would_be_late_adds_a_machine_on_demand_if_the_money_lasts():
    fleet, for_sale = [peer("a", spot=True)], [peer("spot", usd=0.5, spot=True), peer("on demand", usd=2.0)]
    assert change(fleet, for_sale)[0] == "spot"
    assert change(fleet, for_sale, within_s=12 * 3600) == ("on demand", None)
    assert change(fleet, for_sale, left_usd=25.0, within_s=12 * 3600) is None


def test_a_change_counts_on_no_laptop_afterwards():
    fleet = [peer("a", medium=1.0), peer("b", 3.0)]
    assert change(fleet, [peer("spot", spot=True)]) is None
    assert (
        change([peer("a", medium=1.0), peer("b", usd=1.1)], [peer("cheap and slow", 3.0, usd=0.01)]) is None
    )
