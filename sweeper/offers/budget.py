"""Turns a budget into times.

The `limit` is when a lease's money would be spent. Before it come the cutoff, at which the machine releases itself,
and before that the controller's deadline, which leaves time to upload the results.
"""

RELEASE_S = 90.0  # 30 s for the provider to end it, and most round the bill up to a whole minute
SAVE_S = 60.0  # for the last upload, besides its checkpoints
UPLOAD_BYTES_PER_S = 10e6
LEAST_S = RELEASE_S + SAVE_S + 120.0  # a shorter lease would end before it had booted


def seconds(usd: float, usd_per_hour: float) -> float:
    return usd / usd_per_hour * 3600


def cutoff(limit: float, usd_per_hour: float, traffic_usd: float = 0.0) -> float:
    """Return when the machine releases itself, whatever is going on."""
    return limit - seconds(traffic_usd, usd_per_hour) - RELEASE_S


def deadline(cutoff: float, unsent_bytes: int = 0) -> float:
    """Return when the controller must have saved and exited."""
    return cutoff - SAVE_S - unsent_bytes / UPLOAD_BYTES_PER_S
