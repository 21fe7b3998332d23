"""`sweeper doctor --cloud`: runs a cloud's trial rental by itself."""

from importlib import metadata

from sweeper import tracking
from sweeper.backends.base import Finding, Listener, Proposal
from sweeper.backends.cloud import backend, quote
from sweeper.backends.cloud.providers import accounts
from sweeper.backends.cloud.trial import Trial
from sweeper.errors import SweeperError
from sweeper.formatting import dollars
from sweeper.settings.cloud import cloud_name
from sweeper.store.remote.job import LAPTOP, WANDB


def propose(cloud: str, overrides: list[str]) -> tuple[Trial, Proposal]:
    try:
        cloud = cloud_name(cloud)
    except ValueError as error:
        raise SweeperError(f"--cloud: {error}") from None
    if steps := accounts.how_to_set_up(cloud):
        raise SweeperError(f"{cloud} is not set up here. Run: {steps}")
    trial = Trial(cloud, {"results": WANDB if tracking.api_key() else LAPTOP}, overrides)
    upload, _ = trial.checked
    terms = quote.terms(upload, trial.quote, estimate="a few minutes")
    question = f"Rent it, and spend at most {dollars(trial.quote.left_usd)}?"
    return trial, Proposal(lambda _: None, upload.warnings, terms, question)


def examine(trial: Trial, listener: Listener) -> list[Finding]:
    return trial.examine(backend.clouds(), listener.say, trial.quote.budget_usd)


def versions() -> str:
    return ", ".join(f"{name} {metadata.version(name)}" for name in ("sweeper", "skypilot", "torch"))
