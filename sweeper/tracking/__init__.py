"""Follows a sweep folder into W&B. The client runs in a process of its own, which can always be killed."""

from sweeper.tracking.account import api_key, run_environment
from sweeper.tracking.process import Following, follow, is_online, sync

__all__ = ["Following", "api_key", "follow", "is_online", "run_environment", "sync"]
