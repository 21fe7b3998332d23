"""What sweeper needs from a provider's REST API, and the HTTP client that all of them share."""

import math
import re
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from typing import Any, ClassVar

import requests

from sweeper.backends.cloud.providers import accounts
from sweeper.backends.remote.provider import NoAnswer
from sweeper.offer import Offer
from sweeper.offers.clouds import TERMS
from sweeper.offers.needs import Needs

Row = dict[str, Any]

FIRST_PAUSE_S = 1.1  # after a 429. The shortest interval that a provider asks for is a second
_LONGEST_PAUSE_S = 13.0
_TIMEOUT_S = 30.0
_ROUNDING_USD = 1e-4
# Each provider's rate limits: the requests that one covers, and how many of them it allows in how many seconds.
_LIMITS = {
    "lambda": [("", 1, 1.0), ("POST .*/launch", 1, 10.0)],
    "runpod": [("", 60, 60.0)],
    "vast": [
        ("POST /v0/bundles", 10, 60.0),
        ("PUT /v0/asks", 1, 4.5),
        ("GET /v1/instances", 1, 1.0),
        ("GET /v0/instances", 1, 2.0),
        ("POST /v0/instances", 1, 1.0),
        ("DELETE", 1, 3.0),
    ],
}
_JITTER_S = 0.2  # one request may take this much longer on its way than the next
_STEP_S = 0.5  # how soon a wait notices that its launch is cancelled


class ApiError(NoAnswer):
    """A request failed. The message never holds the key."""

    def __init__(self, message: str, status: int | None = None, code: str = "") -> None:
        super().__init__(message)
        self.status = status  # None: no answer came, so the request may yet have been carried out
        self.code = code  # the provider's own name for the error


@dataclass
class NotRented(Exception):
    reason: str
    avoid_days: float = 0  # 0: the host is not to blame
    of_account: bool = False  # no other offer of this cloud would fare better

    def __str__(self) -> str:
        return self.reason


class InstanceStatus(Enum):
    BOOTING = auto()
    RUNNING = auto()
    SILENT = auto()  # the provider has lost touch with its host, which may come back
    STOPPED = auto()  # it will not run by itself again, and its disk may still be billed
    GONE = auto()


@dataclass(frozen=True)
class Instance:
    id: str
    status: InstanceStatus
    word: str = ""  # the provider's own for the status
    usd_per_hour: float = 0.0  # 0: not said
    ssh_host: str | None = None
    ssh_port: int | None = None
    private_address: str = "127.0.0.1"


@dataclass(frozen=True)
class Boot:
    """What a new machine starts with."""

    public_key: str
    image: str
    unclaimed_s: float  # if sweeper has not connected by then, it is to release itself


@dataclass(frozen=True)
class Call:
    method: str
    path: str
    body: Row | None = None


class Account:
    """Holds what the clients of one account share, in all of this process's threads."""

    def __init__(self, cloud: str) -> None:
        self.renting = threading.Lock()  # held from the last look at an offer until it is rented
        self._lock = threading.Lock()
        self._sent = {limit: deque[float](maxlen=limit[1]) for limit in _LIMITS[cloud]}
        self._names: set[str] = set()
        self._listing: dict[str, Instance] = {}
        self._listed_at: float | None = None

    def wait_s(self, call: Call) -> float:
        """Count a request as sent and return 0, or return how long it has to wait."""
        request = f"{call.method} {call.path}"
        with self._lock:
            now = time.monotonic()
            sent = {limit: times for limit, times in self._sent.items() if re.match(limit[0], request)}
            full = [times[0] + period_s for (_, most, period_s), times in sent.items() if len(times) == most]
            if full and (wait_s := max(full) + _JITTER_S - now) > 1e-3:
                return wait_s
            for times in sent.values():
                times.append(now)
        return 0.0

    def listed(self, api: "Api", name: str, instance_id: str, max_age_s: float) -> Instance | None:
        """Return a machine as the last listing showed it, if that did. One listing serves all that are booting."""
        with self._lock:
            self._names.add(name)
            names, last = sorted(self._names), self._listed_at
            if is_due := last is None or time.monotonic() >= last + max_age_s:
                self._listed_at = math.inf  # no other thread asks meanwhile
        if is_due:
            try:
                self._listing = {one.id: one for one in api.named(*names)}
            except ApiError:
                self._listing = {}
            finally:
                self._listed_at = time.monotonic()
        return self._listing.get(instance_id)


@cache
def account_of(cloud: str, key: str) -> Account:
    return Account(cloud)


class Api(ABC):
    """One cloud account. Only an explicit answer about a machine's own id says that the machine is gone."""

    cloud: ClassVar[str]
    url: str

    def __init__(self, key: str | None = None, patience_s: float = 75.0) -> None:
        """`patience_s` is how long a request is tried again while the provider answers 429."""
        self.title, self._patience_s = TERMS[self.cloud].title, patience_s
        try:
            self.key = key or accounts.api_key(self.cloud)
        except accounts.NoKey as error:
            raise ApiError(str(error), 401) from None
        self.account = account_of(self.cloud, self.key)
        self.is_cancelled: Callable[[], bool] = lambda: False

    def sleep(self, seconds: float) -> None:
        """Wait, and raise NotRented as soon as the launch that this client serves is cancelled."""
        for _ in range(steps := math.ceil(seconds / _STEP_S)):
            time.sleep(seconds / steps)
            if self.is_cancelled():
                raise NotRented("it was released")

    @abstractmethod
    def in_stock(self, listed: list[Offer], needs: Needs) -> list[Offer] | None:
        """Return what can be rented now, or None if the API cannot say. `listed` is the cloud's catalog."""

    @abstractmethod
    def create(self, offer: Offer, name: str, boot: Boot) -> str:
        """Rent one machine of this offer, and return its id."""

    @abstractmethod
    def named(self, *names: str) -> list[Instance]:
        """List the machines with any of these names, stopped ones too."""

    @abstractmethod
    def show_call(self, instance_id: str) -> Call:
        """Return the request that describes one machine. The machine makes it too, to prove that it can."""

    @abstractmethod
    def terminate_call(self, instance_id: str) -> Call:
        """Return the request that ends one machine. The machine makes it too, to release itself."""

    @abstractmethod
    def _shown(self, reply: Any) -> Instance | None:
        """Read the reply to `show_call`."""

    @abstractmethod
    def _explain(self, status: int, reply: Any) -> tuple[str, str]:
        """Return the code and the message of an error's JSON body."""

    _NOT_FOUND: ClassVar[tuple[str, ...]]  # the codes with which a 404 means that there is no such machine
    _NO_SUCH_ID: ClassVar[str] = ""  # an id that no machine has, on a cloud whose keys can have fewer rights

    def register_key(self, instance_id: str, public_key: str) -> None:  # noqa: B027 (most need nothing)
        """Make sure that the SSH key which a booted machine was created with keeps working."""

    def check_key(self) -> None:
        """Raise ApiError, with the fix, if the key cannot be used to rent. This rents nothing."""
        self.named()
        if self._NO_SUCH_ID:  # a key may be able to list machines, and not to rent or end them
            try:
                self.terminate(self._NO_SUCH_ID)
            except ApiError as error:
                if error.status not in (400, 422):
                    raise

    def instance(self, instance_id: str) -> Instance:
        with self._unless_gone(), self.reading():
            if found := self._shown(self.send(self.show_call(instance_id))):
                return found
        return Instance(instance_id, InstanceStatus.GONE)

    def terminate(self, instance_id: str) -> None:
        """Return once the provider has accepted the request, or has said that there is no such machine."""
        with self._unless_gone():
            self.send(self.terminate_call(instance_id))

    def send(self, call: Call, **query: object) -> Any:
        """Make a request in its turn, and return its JSON. Only after a 429 is it safe to try again."""
        left_s, pause = self._patience_s, FIRST_PAUSE_S
        while (response := self._request(call, query)).status_code == 429:
            asked = response.headers.get("Retry-After", "")
            wait = max(1.0, float(asked)) if asked.isdigit() else pause
            # Vast's daily quota of searches does not pass before midnight.
            if wait > left_s or "search_quota_exceeded" in response.text:
                break
            self.sleep(wait)
            left_s, pause = left_s - wait, min(2 * pause, _LONGEST_PAUSE_S)
        if response.status_code >= 300:
            raise self._error(response)
        with self.reading():
            reply = None if response.status_code == 204 else response.json()
        if isinstance(reply, dict) and reply.get("success") is False:
            raise self._error(response)
        return reply

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Turn a reply of the wrong shape into an error, so that it is never taken for an empty one."""
        try:
            yield
        except (ValueError, LookupError, TypeError, AttributeError):
            raise ApiError(f"{self.title}'s answer cannot be read") from None

    def _request(self, call: Call, query: Row) -> requests.Response:
        def authorize(request: requests.PreparedRequest) -> requests.PreparedRequest:
            request.headers["Authorization"] = f"Bearer {self.key}"  # as `auth`, or ~/.netrc would replace it
            return request

        while wait_s := self.account.wait_s(call):
            self.sleep(wait_s)
        try:
            return requests.request(
                call.method,
                self.url + call.path,
                params=query,
                json=call.body,
                auth=authorize,
                timeout=min(_TIMEOUT_S, max(self._patience_s, 1.0)),
                allow_redirects=False,  # a redirect would turn the request into a GET
            )
        except requests.RequestException:
            raise ApiError(f"{self.title} cannot be reached") from None

    def _error(self, response: requests.Response) -> ApiError:
        status = response.status_code
        try:
            code, said = self._explain(status, response.json())
        except (ValueError, LookupError, TypeError, AttributeError):
            code, said = "", response.reason
        said = printable(said.replace(self.key, "KEY"), 300).rstrip(".")
        return ApiError(f"{self.title} answered {status}: {said}{self._fix(status, said)}", status, code)

    def _fix(self, status: int, said: str) -> str:
        return f". Run: {accounts.how_to_log_in(self.cloud)}" if status == 401 else ""

    @contextmanager
    def _unless_gone(self) -> Iterator[None]:
        try:
            yield
        except ApiError as error:
            if error.status != 404 or error.code not in self._NOT_FOUND:
                raise


def rows(listing: Any, read: Callable[[Row], Instance], wanted: Callable[[Row], bool]) -> list[Instance]:
    """Read a listing inside `Api.reading`. Anything but a list of objects raises."""
    if not isinstance(listing, list):
        raise TypeError
    return [read(row) for row in listing if wanted(row)]


def printable(value: object, most: int = 60) -> str:
    """Return a stranger's words on one line, without anything that would steer a terminal."""
    return "".join(filter(str.isprintable, " ".join(str(value or "unknown").split())))[:most]


def check_price(usd_per_hour: float, offer: Offer, avoid_days: float = 0) -> None:
    """Refuse one machine that costs more than the user agreed to."""
    agreed = offer.usd_per_hour / offer.machines
    if usd_per_hour > agreed + _ROUNDING_USD:
        raise NotRented(f"its price rose from ${agreed:.3f} to ${usd_per_hour:.3f} an hour", avoid_days)
