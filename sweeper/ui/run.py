"""Works out what the live page shows of one run, beyond what `sweeper show` does."""

import json
import os
import re
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any

from sweeper.nested import flatten
from sweeper.report.ranking.leaderboard import Config, Ranking
from sweeper.report.values import key
from sweeper.store.results import RunResult

# Only these are sent as what they are. SVG can hold a script, so it is text like the rest.
IMAGE_TYPES = {
    ".png": "image/png",
    ".jpg": "image/jpeg",
    ".jpeg": "image/jpeg",
    ".gif": "image/gif",
    ".webp": "image/webp",
}


def image_type(name: str) -> str | None:
    return IMAGE_TYPES.get(PurePosixPath(name).suffix.lower())


def images(about: dict[str, Any]) -> list[tuple[str, float]]:
    """Return the images among a run's files, with step 9 before step 10, and when each was written."""
    found = []
    for name in sorted(filter(image_type, about["files"]), key=_in_order):
        with suppress(OSError):
            found.append((name, os.lstat(os.path.join(about["dir"], name)).st_mtime))
    return found


def _in_order(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def settings_of(run: RunResult) -> dict[str, Any]:
    """Return a run's config with dotted keys. Its varied keys are there too, as a typed command has no config."""
    return flatten(run.run.config_and_env) | {
        name: value for name, value in run.run.params.items() if not isinstance(value, dict)
    }


def spelled(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def place(ranking: Ranking, run: RunResult) -> tuple[int, Config]:
    """Return the config that a run belongs to, and its rank from 1."""
    found = enumerate(ranking.configs, 1)
    return next((rank, config) for rank, config in found if any(one.id == run.id for one in config.runs))


def differences(ranking: Ranking, run: RunResult) -> list[tuple[str, str, str]]:
    """Return each key in which a run differs from the best config, with both values. A seed is no difference."""
    if not ranking.best:
        return []

    def seed(one: RunResult) -> list[object]:
        return [key(one.run.params.get(axis)) for axis in ranking.repeats]

    # With the same seed, the keys that are derived from it agree too.
    twin = next((one for one in ranking.best.runs if seed(one) == seed(run)), ranking.best.runs[0])
    own, best = ({name: spelled(value) for name, value in settings_of(one).items()} for one in (run, twin))
    return [
        (name, own.get(name, "–"), best.get(name, "–"))
        for name in own | best
        if own.get(name) != best.get(name) and name not in ranking.repeats
    ]
