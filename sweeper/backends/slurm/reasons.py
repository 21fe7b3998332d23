"""Explains why sbatch refused a job, or why one is pending, and names the setting to change."""

import re
from collections.abc import Iterable

_SIZE = "sweeper.slurm.gpus, cpus, memory_gib or constraint"
# The first pattern that matches counts. They cover sbatch's errors and squeue's reasons, which share many words.
_SETTINGS = {
    r"MaxSubmit": "sweeper.slurm.jobs",
    r"time ?limit|MaxWall|--time\b": "sweeper.slurm.time",
    r"mutually exclusive": "sweeper.slurm.memory_gib or options",
    r"memory|(Max|Min)Mem": "sweeper.slurm.memory_gib",
    r"gres|generic resource|gpu(?!.*partition)": "sweeper.slurm.gpus",
    r"cpu|processors": "sweeper.slurm.cpus",
    r"feature": "sweeper.slurm.constraint",
    r"invalid ?qos|qos ?not ?(allowed|permitted)": "sweeper.slurm.qos",
    r"account(?!ing)": "sweeper.slurm.account",
    r"node configuration|PartitionConfig|BadConstraints": f"{_SIZE}, or choose another partition",
    r"partition": "sweeper.slurm.partition",
    r"qos": "sweeper.slurm.qos",
    r"unrecognized option|node name|reservation|dependency": "sweeper.slurm.options",
}
_WAITS = {
    "": "Slurm has not looked at it yet",
    "Priority": "other jobs are ahead of it",
    "Resources": "it waits for GPUs, cores or memory to come free",
    "BeginTime": "it may not start yet",
    "Dependency": "it waits for another job",
    "JobHeldUser": "it is held, until `scontrol release`",
    "JobHeldAdmin": "an administrator holds it",
    "ReqNodeNotAvail": "its nodes are down or reserved; a shorter sweeper.slurm.time may fit before maintenance",
    "PartitionDown": "its partition is down",
}
_NEVER = re.compile(
    r"Partition(TimeLimit|Config|NodeLimit)|BadConstraints|Invalid\w+|\w+NotAllowed|\w+PerJob(Limit)?|\w+PerNode"
    r"|QOSMin\w+|DependencyNeverSatisfied|MaxMemPerLimit"
)


def _setting(words: str) -> str | None:
    return next(
        (name for pattern, name in _SETTINGS.items() if re.search(pattern, words, re.IGNORECASE)), None
    )


def after_refusal(words: str, options: Iterable[str]) -> str:
    """Return the next move after sbatch has said `words`. `options` are the keys of `sweeper.slurm.options`."""
    if re.search(
        r"contact slurm controller|timed out|no answer came|configuration source", words, re.IGNORECASE
    ):
        return "Check that Slurm answers, with sinfo, and run this again."
    if own := next((name for name in options if re.search(rf"--{name}(?![\w-])", words)), None):
        return f"Change sweeper.slurm.options.{own}."
    if re.search(r"Invalid generic resource|--gres", words):
        return "Change sweeper.slurm.gpus. If the cluster hands out whole nodes, set sweeper.slurm.options.gres=false."
    # Neither the user's own word, as in "partition specified: gpu", nor the list of all limits tells the cause.
    cause = re.sub(r"specified: .*|Job violates accounting.*", "", words)
    return f"Change {_setting(cause) or 'the sweeper.slurm section'}."


def never_starts(reason: str) -> bool:
    """Say whether a job that is pending for this reason asks for more than it will ever be given."""
    return _NEVER.fullmatch(reason) is not None


def why_pending(reason: str, restarts: int) -> str:
    if never_starts(reason):
        return f"it cannot start as it is. Stop the sweep, and change {_setting(reason) or _SIZE}"
    if reason == "BeginTime" and restarts:
        return "Slurm holds a requeued job for about two minutes"
    if re.match(r"(QOS|Assoc)(Grp|Max)|Max\w+PerAccount", reason):
        return "you or your group are at a limit of the cluster's"
    return _WAITS.get(reason.partition(",")[0], "")
