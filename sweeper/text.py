"""Turns the bytes of a user's file into text."""

import json


def decode(data: bytes) -> str:
    """Return the text of UTF-8, UTF-16 or UTF-32 bytes, without any byte order mark.

    Windows editors and PowerShell write all of these. A byte that cannot be decoded becomes U+FFFD.
    """
    return data.decode(json.detect_encoding(data), errors="replace")
