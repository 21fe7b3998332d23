"""The format of a sweep folder: the fields of every record, which docs/folder.md explains.

Released folders hold these names, so none may be renamed or removed, whatever becomes of the dataclasses that
they are read into. An optional field or a new event may be added, because readers ignore those that they do not
know. Any other change, such as a new `reason`, `state` or `outcome`, needs a higher `folder.FORMAT`.
"""

import dataclasses
from collections.abc import Collection, Mapping
from functools import cache
from typing import Any, Literal, TypedDict, TypeVar

from sweeper.model import Run
from sweeper.offer import Host, Offer

_T = TypeVar("_T")

# The version of how live processes talk to each other: requests, claims, heartbeats and changed grids. Raise it when
# a running controller of the last release would misread or ignore what this one asks of it.
PROTOCOL = 1


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# sweep.json
HEADER = _names("format salt created")

# grids/*.json. Its `settings` are the config's own `sweeper:` keys.
GRID = _names(
    "name source root settings axes runs overrides space recipe secrets rehearsal bundled notes bench "
    "app_configs top sources goal_from revived goals invocation notify_mark"
)
# Also in a grid: the ways from the folder to the project, and to where the sweep was run from.
GRID_PLACE = _names("root_from_folder cwd_from_folder")
INVOCATION = _names("cwd config command entry count jobs place notified")
RUN = _names(
    "id params config argv env gpus cpus gpu_memory_gib tflop min_seconds timeout_s extent identity "
    "resume_args sources min_seconds_busy takes_s"
)
BENCH = _names("runs sweep_size key start stacks")
SEARCH = _names(  # the grid's `recipe`
    "laws choices first words exclusions recipe drawn more repeats starts options earlier budget samples"
)
EARLIER = _names("adopted hints barred count joined has_proposed")  # the `earlier` within that
RECIPE = _names(
    "world axes params passing holes lead tail hydra_job as_script composed"
)  # the `recipe` within that
WORLD = _names("source root now env theirs files fingerprints node_variables")
AXIS = _names("key values where prefix swept law group in_file glob stop")
LAW = _names("kind a b q weights")

# requests/*.json
REQUEST = _names("kind t runs sessions attempts")

# starts/*.json
START = _names("name code requests retry")

# journal/*.jsonl, by event. Every event, here and in a lease's journals, also has `event` and `t`.
JOURNAL = {
    "start": _names(
        "usd_per_hour lease cloud continues host pid pid_space timeout_s clock_ahead_s code start job "
        "job_restarts protocol"
    ),
    "sharing": _names("start"),
    "machine": _names("machine host cores memory_bytes gpus joined"),
    "gpu": _names("machine gpu"),
    "ready": _names("machine"),
    "left": _names("machine"),
    "attempt": _names("run_id name machine gpus code extent threads session started claim redos stacked"),
    "end": _names(
        "run_id name ended reason state message step metrics kept_s progress "
        "peak_gpu_bytes peak_host_bytes cpu_seconds gpu_use old_schedule log session used resumed old_files"
    ),
    "retry": _names("runs attempts"),
    "steered": _names("grid requests code"),
    "measured": _names(
        "run_id card peak_gpu_bytes peak_host_bytes cores seconds sharing alone_seconds busy_seconds extent "
        "sharing_mode stacked"
    ),
    "proposed": _names("run search session"),
    "estimate": _names("hours"),
    "round": _names(
        "run_id copies one_card failure host_memory steps sec_per_step seconds evaluated card card_bytes "
        "peak_gpu_bytes peak_host_bytes gpu_use cores checkpoint_bytes sharing_mode stacked"
    ),
    "note": _names("text level kind"),
    "finish": _names("outcome message"),
}
GPU = _names("id card memory_bytes used_bytes use watts")
PROPOSAL = _names("space draw points repeat")  # the `search` of a `proposed` event

# journal/*.live.json. Its `gpus` have `machine` besides the fields of GPU, and its `attempts` are by run id.
HEARTBEAT = _names("t doing stopping seconds_left seconds_left_range gpus attempts waiting running_s")
HEARTBEAT_ATTEMPT = _names(
    "name step metrics finished total peak_gpu_bytes peak_host_bytes silent_s resumable"
)

# An attempt's metrics.jsonl, tensorboard.jsonl and printed.jsonl, by the field that tells the kind of line.
# Every line has `t`.
METRICS = {
    "values": _names("step at from file tags rename whole"),
    "loop": _names("first resumable place"),
    "checkpoint": _names("offset crc32 latest last base"),
    "resume": _names("from_step latest"),
    **dict.fromkeys(
        ("finished", "returned", "stopped", "raised", "gpu", "old_schedule", "unusable"), _names("")
    ),
}
ENVIRONMENT = _names("host platform python sweeper card driver gpus threads code packages")
COMMAND = _names("argv cwd")
CLEANED = _names("files")  # an attempt's cleaned.json
CODE = _names("commit dirty diff files inputs configs used own wrote")
RESUME_FAILED = _names("file")

# leases/ID.jsonl, which the laptop writes.
LEASE = {
    "ordered": _names(
        "folder offer limit boot_by setup_s results checkpoints_every_s hosts fleet paid_until"
    ),
    "launched": _names("head link"),
    "borrowed": _names("name"),
    "host": _names("name trouble"),
    "refused": _names("why"),
    "ready": _names("note"),
    "released": _names("exact reason"),
    **dict.fromkeys(("rented", "lost", "cancelled", "collected"), _names("")),
}
FLEET = _names("start usd usd_per_hour began est_hours est_usd basis")
OFFER = _names(
    "cloud region instance card gpus machines gpu_memory_gib cores memory_gib disk_gib spot usd_per_hour "
    "usd_per_gb_out usd_to_start est_hours est_usd basis zone accelerator arm host in_stock gpu_id "
    "est_hours_low est_hours_high est_usd_low est_usd_high"
)
HOST = _names(
    "machine_id reliability download_mbps dlperf cuda nvlink free_disk_gib hours_left usd_per_gb_in speed "
    "bid_usd_per_hour datacenter"
)

# leases/ID.machine.jsonl, which the rented machine writes.
LEASE_MACHINE = {
    "beat": _names("bytes_out bytes_in requests_usd joined"),
    "ended": _names("bytes_out bytes_in requests_usd why"),
    "waiting": _names("why"),
    "warning": _names("text"),
    "left": _names("bytes_out bytes_in requests_usd"),
    "halting": _names("why outcome"),
    "rejoined": _names(""),
}

# leases/FLEET.funds.json
FUNDS = _names("t held")


class StoredMetric(TypedDict):
    name: str
    goal: Literal["minimize", "maximize"]
    target: float | None


class StoredResources(TypedDict):
    per_gpu: int | Literal["auto"]
    bf16: bool
    sharing: Literal["time", "mps"]  # absent from older folders


class StoredCloud(TypedDict):
    budget_usd: float


class StoredSettings(TypedDict):
    """The parts of a grid's `settings` that readers and actors use, without the time that pydantic takes to load."""

    entry: str | None
    command: list[str] | None
    resume_args: list[str]  # this and the next are absent from older folders
    resume_if: str | None
    prepare: str | None
    fork: bool
    stack: list[str]  # absent from older folders
    patterns: list[str]
    metric_files: list[str] | None  # absent from older folders
    checkpoint_every: str  # in seconds, as in "300.0s"
    stop_grace: str
    metric: StoredMetric | None
    repeat: str | None
    resources: StoredResources
    wandb: dict[str, Any]
    cloud: StoredCloud | None


def only(fields: Collection[str], record: Mapping[str, Any]) -> dict[str, Any]:
    """Return a record without the fields that a later release may have added."""
    return {name: value for name, value in record.items() if name in fields}


def known(kind: type[_T], record: Mapping[str, Any], fields: frozenset[str] = frozenset()) -> _T:
    """Build a dataclass from a record, ignoring the fields that a later release may have added.

    The record's `fields` in this schema are always passed on, so that renaming one in the dataclass raises a
    TypeError and does not quietly give it its default.
    """
    return kind(**only(_fields(kind, fields), record))  # type: ignore[arg-type]


@cache
def _fields(kind: Any, more: frozenset[str]) -> frozenset[str]:
    return more | {field.name for field in dataclasses.fields(kind)}


def run_from(record: Mapping[str, Any]) -> Run:
    argv = record.get("argv")
    return known(Run, {**record, "argv": None if argv is None else tuple(argv)}, RUN)


def offer_from(record: Mapping[str, Any]) -> Offer:
    return known(Offer, {**record, "host": record.get("host") and known(Host, record["host"], HOST)}, OFFER)
