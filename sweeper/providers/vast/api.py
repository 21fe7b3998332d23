"""The one door to Vast's SDK. Queries go as dicts, since its parser drops filters that it cannot read."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sweeper.offers.clouds import TERMS

Row = dict[str, Any]


class VastError(Exception):
    """A request failed. The message never holds the key."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status  # None: no answer came, so the request may yet have been carried out


def key() -> str:
    """The file's, not $VAST_API_KEY: the file is what SkyPilot gives the machine to release itself with."""
    file = Path(TERMS["vast"].key_files[0]).expanduser()
    try:
        text = file.read_text(encoding="ascii").strip()
    except (OSError, ValueError):
        text = ""
    if len(text.split()) != 1 or not text.isprintable():
        raise VastError(f"{file} does not hold a key alone. Run: vastai set api-key KEY", 401)
    return text


class Vast:
    def __init__(self, timeout_s: float = 30.0, tries: int = 3) -> None:
        from vastai import VastAI

        self._key = key()
        self._sdk = VastAI(self._key, os.environ.get("VAST_URL"), retry=tries)
        self._sdk.client.timeout = timeout_s
        self.url: str = self._sdk.client.server_url

    def search(
        self, query: Row, bid: bool, disk_gib: int, order: str = "dph_total", limit: int = 200
    ) -> list[Row]:
        with self._errors():
            kind = "bid" if bid else "on-demand"
            return _rows(
                self._sdk.search_offers(query, type=kind, order=order, limit=limit, storage=disk_gib)
            )

    def create(self, offer_id: int, **details: Any) -> int:
        with self._errors():
            reply = self._sdk.create_instance(id=offer_id, **details)
            if not reply.get("success"):
                raise VastError(f"Vast refused: {self._said(reply)}", 400)
            return int(reply["new_contract"])

    def instances(self, label: str) -> list[Row]:
        """Stopped ones too."""
        with self._errors():
            return [row for row in _rows(self._sdk.show_instances()) if row.get("label") == label]

    def destroy(self, instance_id: int) -> None:
        try:
            with self._errors():
                self._sdk.destroy_instance(id=instance_id)
        except VastError as error:
            if error.status != 404:
                raise

    @contextmanager
    def _errors(self) -> Iterator[None]:
        import requests

        try:
            yield
        except requests.HTTPError as error:
            assert error.response is not None
            status = error.response.status_code
            try:
                said = self._said(error.response.json())
            except (ValueError, AttributeError):
                said = error.response.reason
            fix = ". Run: vastai set api-key KEY" if status == 401 else ""
            raise VastError(f"Vast answered {status}: {said}{fix}", status) from None
        except (requests.ConnectionError, requests.Timeout):
            raise VastError("Vast cannot be reached") from None
        except (requests.RequestException, ValueError, KeyError, TypeError, AttributeError):
            raise VastError("Vast's answer cannot be read") from None

    def _said(self, reply: Row) -> str:
        text = str(reply.get("msg") or reply.get("detail") or reply.get("error"))
        return " ".join(text.replace(self._key, "KEY").split())[:200]


def _rows(reply: Any) -> list[Row]:
    return [row for row in reply if isinstance(row, dict)]
