"""Checks one run's config. A typo must stop the run, and not quietly train something else."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Recipe:
    model: str
    width: int
    optimizer: str
    lr: float
    data: str
    augment: bool
    data_root: str | None
    epochs: int
    label_noise: float
    seed: int
    batch_size: int
    accumulate: int
    precision: str
    eval_every: int
    fast_path: str

    @property
    def network(self) -> str:
        return f"{self.model}-{self.width}-{self.precision}"


def read_stack(cfgs: Sequence[Any]) -> list[Recipe]:
    recipes = [read(cfg) for cfg in cfgs]
    for name in sorted(vars(recipes[0]).keys() - {"seed", "label_noise"}):
        if len({getattr(recipe, name) for recipe in recipes}) > 1:
            raise ValueError(
                f"The runs of this stack differ in {name}. Keep sweeper.stack to seed and label_noise."
            )
    return recipes


def read(cfg: Any) -> Recipe:
    recipe = Recipe(
        model=_one_of(cfg, "model.name", "resnet18k", "cnn", "mlp"),
        width=_whole(cfg, "model.width"),
        optimizer=_one_of(cfg, "optimizer.name", "adam", "sgd"),
        lr=_number(cfg, "optimizer.lr"),
        data=_one_of(cfg, "data.name", "cifar10", "cifar100", "fashion_mnist", "digits"),
        augment=bool(_one_of(cfg, "data.augment", True, False)),
        data_root=None if cfg["data"]["root"] is None else str(cfg["data"]["root"]),
        epochs=_whole(cfg, "epochs"),
        label_noise=_number(cfg, "label_noise", most=1),
        seed=_whole(cfg, "seed", least=0),
        batch_size=_whole(cfg, "batch_size"),
        accumulate=_whole(cfg, "accumulate"),
        precision=_one_of(cfg, "precision", "bf16", "fp16", "fp32"),
        eval_every=_whole(cfg, "eval_every"),
        fast_path=_one_of(cfg, "fast_path", "auto", "plain", "graph", "compile"),
    )
    if recipe.accumulate > recipe.batch_size:
        raise _refusal("accumulate", recipe.accumulate, f"at most batch_size, which is {recipe.batch_size}")
    return recipe


def _get(cfg: Any, key: str) -> Any:
    for part in key.split("."):
        cfg = cfg[part]
    return cfg


def _one_of(cfg: Any, key: str, *choices: object) -> Any:
    if (value := _get(cfg, key)) not in choices:
        raise _refusal(key, value, "one of " + ", ".join(str(choice).lower() for choice in choices))
    return value


def _whole(cfg: Any, key: str, least: int = 1) -> int:
    value = _get(cfg, key)
    if type(value) not in (int, float) or value % 1 != 0 or value < least:  # 4e3 is a whole number too
        raise _refusal(key, value, f"a whole number, {least} or more")
    return int(value)


def _number(cfg: Any, key: str, most: float = math.inf) -> float:
    value = _get(cfg, key)
    if type(value) not in (int, float) or not math.isfinite(value) or not 0 <= value <= most:
        raise _refusal(
            key, value, "a number, 0 or more" if most == math.inf else f"a number from 0 to {most}"
        )
    return float(value)


def _refusal(key: str, value: object, wanted: str) -> ValueError:
    return ValueError(f"The config's {key} is {value!r}. Make it {wanted}.")
