"""The records of a sweep folder, and how they are read."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any, TypeVar

from sweeper.offer import Host, Offer

_T = TypeVar("_T")


def known(kind: type[_T], record: Mapping[str, Any]) -> _T:
    """Build a dataclass from a record, ignoring the fields that a later release may have added."""
    names = {field.name for field in fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: value for name, value in record.items() if name in names})


def offer_from(record: Mapping[str, Any]) -> Offer:
    return known(Offer, {**record, "host": record.get("host") and known(Host, record["host"])})
