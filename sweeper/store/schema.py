"""The format of a sweep folder: the fields of every record, and what they mean. docs/internals.md lists the paths.

Released folders hold these names, so none may be renamed or removed, whatever becomes of the dataclasses that
they are read into. An optional field or a new event may be added, because readers ignore those that they do not
know. Any other change, such as a new `reason`, `state` or `outcome`, needs a higher `folder.FORMAT`.

Names such as `NNNN-X` carry a counter, which orders them whatever the clocks say, and a random part, so that two
copies of a folder never use the same one. In format 2, a run's attempts are ordered by their numbers and not by their
journals. Stored configs hold `<sweeper:run_dir>`, `<sweeper:root>`, `<secret:NAME>` and, for a variable of the run's
own machine, `<env:NAME>` in place of those values. They spell what JSON lacks as `<key:0>`, `<path:a/b>` and
`<bytes:aGk=>`.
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


# sweep.json. The `salt` sets this folder's W&B ids apart.
HEADER = _names("format salt created")

# grids/*.json. Its `settings` are the config's own `sweeper:` keys.
# `root` says whose sweep it is, `invocation` what it was run with, `top` what `--top` chose, `sources` where the
# files in from/ come from, and `goal_from` who gave the metric's goal. `revived` has the pruned runs that come back,
# `goals` a search's objectives and constraints, and `notify_mark` one byte of a hash of the `notify` URLs.
# `recipe.earlier` is what a search knew at its start; one without it began in a release that did not learn, and goes
# on alike.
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

# requests/*.json. The `kind` is `stop`, `redo` or `retry` for single `runs`, or `stop_sweep`. A redo sets aside the
# attempts of these `sessions`, and a retry forgives these failed `attempts`.
REQUEST = _names("kind t runs sessions attempts")

# starts/*.json: what one `sweeper run` gave its workers. `requests` were made before it, and only earlier releases
# filled `retry`.
# claims/KEY/N are journal events that only one worker can create. KEY is a run's id, `search-SPACE` for proposals,
# `reporting` or `prepare-START` for a task that is `held`, or `left` for the order of the workers' exits.
# claims/once/ has what only one worker was to do, and claims/gone/ the sessions that are known to be dead.
START = _names("name code requests retry")

# journal/*.jsonl, by event. Every event, here and in a lease's journals, also has `event` and `t`.
# - start: `usd_per_hour` is for each machine. If the controller started over, `continues` is the first of these
#   sessions. `timeout_s` is its `heartbeat_timeout`, and `clock_ahead_s` compares its clock with the disk's.
# - sharing: from here on it claims its runs, as a worker of this `start`.
# - machine, gpu, ready, left: a machine joined, has this GPU, finished its set-up, or went away.
# - attempt: `extent` is the value of the `identity.extend` key, and `stacked` counts the runs of its stack. A worker
#   adds the number of its `claim`, and how many `redos` the run had. If it died before it could journal a claim,
#   another does, with the first one's `session`.
# - end: `state` is the run's afterwards, and `kept_s` the seconds into the attempt of its last checkpoint.
#   `old_schedule` marks a run that was extended with a scheduler for the old length, `log` is the size and CRC-32 of
#   its metrics.jsonl, `used` its version in code/, and `old_files` what an earlier attempt left and it did not read.
#   A later `end` amends it, but one from another `session` than the attempt's own is final.
# - retry: the pruned `runs` that came back, and their last `attempts`. Earlier releases also wrote it for
#   `--retry-failed`.
# - steered: the `grid` and `requests` that the controller has acted on, and the `code` that it began with.
# - measured: a run's memory, cores and speed on one kind of GPU.
# - proposed: a `run` that a search made. A later one for the same run amends it.
# - estimate, round: the `hours` that a local bench predicted, and one timed round of a bench.
# - note: `text` for the user. Its `kind` is `budget` if it says that the money will run out.
# - finish: it is missing if the controller was killed or started over.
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
# The `search` of a `proposed` event. `space` is a digest, `points` the number of runs in a space that is used up, and
# `repeat` numbers a config's further seeds.
PROPOSAL = _names("space draw points repeat")

# journal/*.live.json. Its `gpus` have `machine` besides the fields of GPU, and its `attempts` are by run id.
HEARTBEAT = _names("t doing stopping seconds_left seconds_left_range gpus attempts waiting running_s")
HEARTBEAT_ATTEMPT = _names(
    "name step metrics finished total peak_gpu_bytes peak_host_bytes silent_s resumable"
)

# An attempt's metrics.jsonl, tensorboard.jsonl and printed.jsonl, by the field that tells the kind of line.
# Every line has `t`, the seconds since the attempt began. mlflow.jsonl and from_files.jsonl are alike.
# - values: a row. Rows of one step merge. `at` has the epoch and step that were printed. `from` names its writer,
#   whose first row has `tags`, `whole` for a summary, and `rename` for the names that make way.
# - loop: `steps` began at step `first`, and ends before step `loop`. `place` is a checksum of the lines that led to
#   it.
# - checkpoint: commits checkpoints/STEP.ckpt, taken when the log was `offset` bytes long, in a loop that began at
#   step `base`. A loop's `last` one counts only if `returned` follows.
# - resume: it went on from the checkpoint of `resume.attempt` at `resume.offset`.
# - finished: how many steps are over.
# - returned, stopped, raised: the run is complete with these final metrics, obeyed a stop, or raised this.
# - gpu: the bytes that its allocator holds, and their peak.
# - old_schedule, unusable: this scheduler was built for the old length, or this checkpoint could not be restored.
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
# code/ has a record and a zip file for each start. An attempt's record has the hashes of the files that it `used`, of
# those that its `own` programs made, and of those that it `wrote`.
CODE = _names("commit dirty diff files inputs configs used own wrote")
RESUME_FAILED = _names("file")

# leases/ID.jsonl, which the laptop writes.
# - ordered: written before anything is rented. The budget would be spent at `limit`, and a fleet's first instalment
#   at `paid_until`.
# - rented, refused: the provider was asked for the machine, or gave none.
# - launched, ready: the machine's job was started, and its set-up is over.
# - cancelled, released: its release began, and the provider confirmed it. `exact` says that it was there until then.
# - collected: all that can be had of its results is in the folder.
# A start on SSH hosts is a lease with no price or limit, whose offer has the cloud `ssh`. `borrowed` comes before
# anything is started on a host, `host` gives its `trouble` or clears it, and `lost` says that the `head` is dead. The
# others reach the head at `link`.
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
# - beat: it is alive. On an SSH head, `joined` lists the other hosts.
# - ended: its controller is over, and `why` if it did not end by itself.
# - waiting: it waits for its results to be pulled.
# - left: its results are safe, and it has begun to release itself.
# - halting, rejoined: a fleet's machine stops its runs, or has reached the bucket again.
LEASE_MACHINE = {
    "beat": _names("bytes_out bytes_in requests_usd joined"),
    "ended": _names("bytes_out bytes_in requests_usd why"),
    "waiting": _names("why"),
    "warning": _names("text"),
    "left": _names("bytes_out bytes_in requests_usd"),
    "halting": _names("why outcome"),
    "rejoined": _names(""),
}

# leases/FLEET.funds.json: what each lease `held` of the money, as read from the bucket at `t`.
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
