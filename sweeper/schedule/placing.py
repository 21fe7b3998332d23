"""One round of choosing where runs go."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from sweeper.model import GIB
from sweeper.schedule.outlook import Outlook
from sweeper.schedule.places import Host, SharedGpu
from sweeper.schedule.sharing import MOST
from sweeper.schedule.waiting import Job

PerGpu = int | Literal["auto"]


@dataclass(frozen=True)
class Spot:
    host: Host
    cards: tuple[SharedGpu, ...]


class Placing:
    """The first run that lacks memory or cards holds a place, which later runs may not take from it."""

    def __init__(self, now: float, hosts: Sequence[Host], per_gpu: PerGpu, outlook: Outlook) -> None:
        self._now, self._hosts, self._per_gpu, self._outlook = now, hosts, per_gpu, outlook
        self._auto = per_gpu == "auto"
        self.blocked: Job | None = None
        self._held: Sequence[SharedGpu] = ()
        self._held_host: Host | None = None

    def find(self, job: Job, only_empty: bool = False) -> Spot | None:
        hosts = [host for host in self._hosts if len(host.cards) >= (job.run.gpus or 0)]
        admitting = [host for host in hosts if host is not self._held_host and host.admits(job, self._auto)]
        with_cards = [host for host in admitting if host.cards and job.run.gpus != 0]
        if job.cards > 1:
            spot = self._whole_cards(job, with_cards)
        else:
            spot = self._one_card(job, with_cards, only_empty) or self._cores(
                job, [host for host in admitting if host not in with_cards], only_empty
            )
        if spot is None and self.blocked is None and hosts and not admitting:
            self.blocked, self._held_host = job, min(hosts, key=lambda host: len(host.attempts))
        return spot

    def _cores(self, job: Job, hosts: list[Host], only_empty: bool) -> Spot | None:
        def has_room(host: Host) -> bool:
            if only_empty and host.attempts:
                return False
            if isinstance(self._per_gpu, int):
                return sum(not attempt.gpus for attempt in host.attempts) < self._per_gpu
            return host.has_core_each(job)

        roomy = [host for host in hosts if has_room(host)]
        return Spot(min(roomy, key=lambda h: len(h.attempts) / h.machine.cores), ()) if roomy else None

    def _whole_cards(self, job: Job, hosts: list[Host]) -> Spot | None:
        choices = []
        for host in hosts:
            cards = [
                card
                for card in host.cards
                if card not in self._held and (card.attempts or card.has_memory(job, self._auto))
            ]
            if len(cards) >= job.cards:
                choices.append(sorted(cards, key=SharedGpu.drained_in)[: job.cards])
        if not choices:
            return None
        cards = min(choices, key=lambda cards: cards[-1].drained_in())
        if not any(card.attempts for card in cards):
            return Spot(cards[0].host, tuple(card for card in cards[0].host.cards if card in cards))
        if self.blocked is None:
            self.blocked, self._held = job, cards
        return None

    def _one_card(self, job: Job, hosts: list[Host], only_empty: bool) -> Spot | None:
        cards = [card for host in hosts for card in host.cards if not (only_empty and card.attempts)]
        urgent = self._auto and self._outlook.urgent(job, cards)
        cards = [card for card in cards if self._wants(card, job, urgent)]
        fitting = [
            card
            for card in cards
            if card.has_memory(job, self._auto)
            and (card not in self._held or (self.blocked and card.may_pass(job, self.blocked)))
        ]
        if fitting:
            card = min(fitting, key=self._fullness)
            return Spot(card.host, (card,))
        if self.blocked is None and (busy := [card for card in cards if card.attempts]):
            self.blocked, self._held = job, [min(busy, key=SharedGpu.drained_in)]
        return None

    def _fullness(self, card: SharedGpu) -> tuple[float, int, int]:
        return (
            self._outlook.load(card) if self._auto else 0,
            len(card.attempts),
            int(card.foreign_bytes // GIB),
        )

    def _wants(self, card: SharedGpu, job: Job, urgent: bool) -> bool:
        """Memory aside, should this card take the run?"""
        attempts, outlook = card.attempts, self._outlook
        if not attempts:
            return True
        if attempts[0].job.cards > 1:
            return False
        if isinstance(self._per_gpu, int):
            return len(attempts) < self._per_gpu
        if len(attempts) >= MOST or any(attempt.pausing for attempt in attempts):
            return False
        return (
            (
                len(attempts) < card.sharing.limit
                or (urgent and card.sharing.full and not card.sharing.making_way)
            )
            and outlook.ends_in_time(job, card)
            and not outlook.stretches(card, job)
            and card.host.has_cores(self._now, job, card)
        )
