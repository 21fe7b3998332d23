"""Follows a sweep folder into W&B. The client runs in a process of its own, which can always be killed."""

from sweeper.tracking.account import api_key, run_environment
from sweeper.tracking.process import FollowerProcess, follow, is_online, sync

__all__ = ["FollowerProcess", "api_key", "follow", "is_online", "run_environment", "sync"]
