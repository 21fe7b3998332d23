"""Tells from a number's name whether it is a result, a setting or bookkeeping."""

import re
from functools import lru_cache
from typing import Literal


def _set(text: str) -> frozenset[str]:
    return frozenset(text.split())


LOWER = _set(
    "loss error err perplexity ppl mse rmse mae nll wer cer fid bpc bpb logloss mlogloss merror mape brier"
)
REWARDS = _set("reward rew return")
HIGHER = REWARDS | _set(
    "accuracy acc score f1 auc auroc aucpr auprc bleu rouge iou miou precision recall top1 top5 psnr ssim dice "
    "map ndcg mrr hits r2"
)
# These may turn a result's direction round, as in `neg_mean_squared_error` or `acc_gap`.
_TURNED = _set(
    "neg negative minus inv inverse std var gap diff delta drop gain reduction improvement regret to"
)
_PLAIN = _set("score mean avg average best final total cv r episode")
# How well a result on this part of the data speaks for a model.
SPLITS = {"train": -1, "training": -1, "test": 1, "testing": 1} | dict.fromkeys(
    ("val", "valid", "validation", "dev", "eval", "evaluation"), 2
)
PARTIAL = "partial_"  # starts the name of a mean over only the first of the held-out batches
# These make a setting even of a result's name, as in `loss_scale`.
_KNOBS = _set(
    "scale weight coef coeff factor interval freq every patience threshold size smoothing clip decay mixed"
)
_SETTINGS = _KNOBS | _set(
    "lr learning seed momentum dropout beta eps epsilon gamma warmup epochs iters workers layer layers head heads "
    "embd dim hidden num n max min batch accumulation rank port id version grad norm"
)
_COSTS = _set(
    "time times runtime elapsed eta second seconds sec ms speed throughput sps fps mfu flos flops mem memory count"
)
_COUNTERS = _set(
    "epoch step steps iter iteration iterations timesteps update updates episode episodes frames samples examples "
    "tokens seen parameters params"
)
_COUNTER = re.compile(
    r"(?:train(?:er|ing)?[/_.])?(?:(epoch)|(?:global[_ ])?(?:step|iter|iteration|iter_num))", re.IGNORECASE
)


@lru_cache(4096)
def words(name: str) -> frozenset[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])(?<!m(?=AP|IoU))", " ", name)
    return frozenset(re.findall(r"f1|r2(?!\d)|top[15]|[a-z]+", spaced.lower()))


@lru_cache(4096)
def counter_kind(name: str) -> str | None:
    """Return `epoch` or `step` if a value of this name says how far training has got."""
    match = _COUNTER.fullmatch(name)
    return match and ("epoch" if match[1] else "step")


@lru_cache(4096)
def is_result(name: str) -> bool:
    """Return whether the name is that of a loss, an error or a score."""
    return bool(words(name) & (LOWER | HIGHER)) and not words(name) & (_KNOBS | _COSTS)


def goal(name: str) -> Literal["minimize", "maximize"] | None:
    """Return the direction that a conventional name implies, or None if it implies none or both."""
    found = words(name)
    if not is_result(name) or found & _TURNED:
        return None
    if found & LOWER:
        is_mixed = found & (HIGHER - {"top1", "top5"}) and not found & {"loss"}  # `dice_loss` is a loss
        return None if is_mixed else "minimize"
    # `r2_score` rises and `lpips_score` falls, so the word `score` says nothing beside one that we do not know.
    return None if found & HIGHER == {"score"} and found - _PLAIN - SPLITS.keys() else "maximize"


def is_objective(name: str) -> bool:
    """Return whether the result is from training, or is a loss that does not say what data it is from."""
    return split_rank(name) < 0 or (split_rank(name) == 0 and "loss" in words(name))


@lru_cache(4096)
def is_setting(name: str) -> bool:
    return bool(words(name) & _SETTINGS) and not is_result(name)


def is_bookkeeping(name: str) -> bool:
    """Return whether the name is that of a setting, a counter or a speed, none of which says how good a run is."""
    return bool(words(name) & (_SETTINGS | _COSTS | _COUNTERS)) and not is_result(name)


def is_counter(name: str) -> bool:
    """Return whether the name is that of something that a run uses up, such as tokens or epochs."""
    return bool(words(name) & (_COUNTERS - {"parameters", "params"} | {"flops", "flos"})) and not is_result(
        name
    )


@lru_cache(4096)
def split_rank(name: str) -> int:
    """Return 2 for a name from validation, 1 from testing, -1 from training, and otherwise 0."""
    return max((SPLITS[word] for word in words(name) if word in SPLITS), default=0)
