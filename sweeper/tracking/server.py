"""Asks W&B what it holds. The client cannot be trusted for that: `finish` returns after a failed upload too."""

import json
from dataclasses import dataclass, field, replace
from typing import Any

import requests
from wandb.errors import AuthenticationError

from sweeper.tracking import account

ROW = "_sweeper_row"  # in each row: how many the run has, with this one

_TIMEOUT_S = 15
_STATE, _SET_ASIDE = "sweeper/state", "set aside"
_DELETED = "created and deleted"

_VIEWER = "query Viewer { viewer { id entity } }"
_RUN = """query RunResumeStatus($project: String, $entity: String, $name: String!) {
  model(name: $project, entityName: $entity) {
    bucket(name: $name, missingOk: true) { summaryMetrics historyTail historyLineCount }
  }
}"""
_MAKE_RUN = """mutation UpsertBucket($project: String, $entity: String, $name: String) {
  upsertBucket(input: {name: $name, modelName: $project, entityName: $entity}) { inserted }
}"""
_RELABEL = """mutation UpsertBucket($project: String, $entity: String, $name: String, $displayName: String,
    $groupName: String, $jobType: String, $summaryMetrics: JSONString) {
  upsertBucket(input: {name: $name, modelName: $project, entityName: $entity, displayName: $displayName,
    groupName: $groupName, jobType: $jobType, summaryMetrics: $summaryMetrics}) { inserted }
}"""
_VIEWS = """query Views($entity: String, $project: String, $name: String) {
  project(name: $project, entityName: $entity) {
    allViews(viewType: "project-view", viewName: $name) { edges { node { id } } }
  }
}"""
_ARTIFACT = """query HasArtifact($entity: String, $project: String, $type: String!, $collection: String!) {
  project(name: $project, entityName: $entity) {
    artifactType(name: $type) { artifactCollection(name: $collection) { __typename } }
  }
}"""


class Trouble(Exception):
    """W&B did not do what was asked. A later try may work."""

    def __init__(self, message: str, wait_s: float = 0.0) -> None:
        super().__init__(message)
        self.wait_s = wait_s


class AccessRefused(Trouble):
    """No later try will work until the user changes something."""


class Rejected(Trouble):
    """The client failed at one run. Others may still go through."""


class Deleted(Trouble):
    """The user deleted this run in W&B, which never takes its id again."""


@dataclass(frozen=True)
class RemoteRun:
    """Holds what the server has of one run. The count is current, but the rest comes from its cache."""

    summary: dict[str, Any] = field(default_factory=dict)
    last_row: dict[str, Any] = field(default_factory=dict)
    rows: int = 0

    @property
    def last_step(self) -> int:
        return int(self.last_row.get("_step", -1))

    @property
    def rows_not_shown(self) -> int:
        """Return how many rows the server has after `last_row`."""
        shown = self.last_row.get(ROW, self.rows) if self.last_row else 0
        return max(0, self.rows - int(shown))


def as_trouble(error: Exception) -> Trouble:
    """Turn whatever the client raised into one short sentence without the key."""
    if isinstance(error, Trouble):
        return error
    text = _sentence(str(error))
    if isinstance(error, AuthenticationError):
        return AccessRefused(f"W&B refuses the key: {text}. {account.HOW_TO_LOG_IN}.")
    if _DELETED in text:
        return Deleted(text)
    return Rejected(f"The W&B client failed: {text}.")


def _sentence(text: str) -> str:
    return " ".join(account.without_key(text).split())[:300].rstrip(".")


def with_entity(place: account.RunGroup) -> account.RunGroup:
    """Check the key, and fill in its default entity."""
    viewer = _ask(_VIEWER).get("viewer")
    if not viewer:
        raise AccessRefused(f"W&B does not know this key. {account.HOW_TO_LOG_IN}.")
    if not (entity := place.entity or viewer["entity"]):
        raise AccessRefused("This W&B account has no default team. Set sweeper.wandb.entity.")
    return replace(place, entity=entity)


def held(place: account.RunGroup, run_id: str) -> RemoteRun:
    reply = _ask(_RUN, entity=place.entity, project=place.project, name=place.id(run_id))
    bucket = (reply.get("model") or {}).get("bucket") or {}
    tail = json.loads(bucket.get("historyTail") or "[]")
    summary = json.loads(bucket.get("summaryMetrics") or "{}")
    return RemoteRun(summary, json.loads(tail[-1]) if tail else {}, bucket.get("historyLineCount") or 0)


def set_aside(place: account.RunGroup, run_id: str, name: str) -> None:
    """Take a run out of its group and the saved view, and rename it and its final metrics. Its curves stay."""
    remote = held(place, run_id)
    if remote == RemoteRun() or remote.summary.get(_STATE) == _SET_ASIDE:
        return
    summary = {key if key.startswith("_") else f"set_aside/{key}": one for key, one in remote.summary.items()}
    _ask(
        _RELABEL,
        entity=place.entity,
        project=place.project,
        name=place.id(run_id),
        displayName=account.shortened(f"({_SET_ASIDE}) {name}"),
        groupName=account.shortened(f"({_SET_ASIDE}) {place.group}"),
        jobType="set-aside",
        summaryMetrics=json.dumps(summary | {_STATE: _SET_ASIDE}),
    )


def was_deleted(place: account.RunGroup, run_id: str) -> bool:
    """Return whether the user deleted the run, by trying to create it. The client's own try drops the reason."""
    try:
        if held(place, run_id) == RemoteRun():
            _ask(_MAKE_RUN, entity=place.entity, project=place.project, name=place.id(run_id))
    except Trouble as trouble:
        return _DELETED in str(trouble)
    return False


def has_view(place: account.RunGroup, name: str) -> bool:
    project = _ask(_VIEWS, entity=place.entity, project=place.project, name=name).get("project")
    return bool(project and project["allViews"]["edges"])


def has_artifact(place: account.RunGroup, type: str, name: str) -> bool:
    reply = _ask(_ARTIFACT, entity=place.entity, project=place.project, type=type, collection=name)
    return bool(((reply.get("project") or {}).get("artifactType") or {}).get("artifactCollection"))


def _ask(query: str, **variables: str | None) -> dict[str, Any]:
    url = account.base_url()
    try:
        reply = requests.post(
            f"{url}/graphql",
            json={"query": query, "variables": variables},
            auth=("api", (account.api_key() or "").encode("ascii", "replace").decode()),
            timeout=_TIMEOUT_S,
        )
    except requests.RequestException as error:
        raise Trouble(f"W&B does not answer at {url} ({type(error).__name__}).") from None
    if reply.status_code == 401:
        raise AccessRefused(f"W&B refuses the key. {account.HOW_TO_LOG_IN}.")
    if reply.status_code == 403:
        raise AccessRefused(
            "W&B does not let this key into the project. Check sweeper.wandb.entity and project."
        )
    if reply.status_code == 429:
        asked = reply.headers.get("Retry-After") or reply.headers.get("RateLimit-Reset", "")
        raise Trouble("W&B is limiting our requests (HTTP 429).", float(asked) if asked.isdigit() else 2.0)
    try:
        body = reply.json()
        data, errors = body.get("data"), [str(error["message"]) for error in body.get("errors") or ()]
    except (ValueError, KeyError, TypeError, AttributeError):
        data, errors = None, []
    # A field that failed is null beside an error, and must not pass for a run or an artifact that is not there.
    if not reply.ok or not isinstance(data, dict) or any("not found" not in error for error in errors):
        why = f": {_sentence('; '.join(errors))}" if errors else ""
        raise Trouble(f"W&B at {url} gives no usable answer (HTTP {reply.status_code}{why}).")
    return data
