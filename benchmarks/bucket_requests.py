"""Count what a fleet's two machines ask of their bucket while they train, with the default timers.

    python -m benchmarks.bucket_requests [MINUTES]

The machines are folders, with the real job and controller, and the laptop is off. A listing is billed as a write.
"""

import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.fleet.rig import Rig

WRITE_USD, READ_USD = 5e-6, 4e-7  # S3's
SETTLE_S = 60


def count(path: Path, minutes: float) -> Counter[str]:
    rig = Rig(path)  # type: ignore[no-untyped-call]
    for name in ("checkpoint_every", "stop_grace", "heartbeat_timeout"):
        del rig.settings[name]
    rig.config |= {"steps": 100_000, "step_s": 1.0}
    try:
        rig.sweeper("run", "demo.yaml", "--yes", "--detach")  # type: ignore[no-untyped-call]
        time.sleep(SETTLE_S)
        (log := path / "requests.log").touch()
        time.sleep(60 * minutes)
        assert len(rig.billing) == 2
        return Counter(line.split()[1] for line in log.read_text().splitlines())
    finally:
        rig.close()  # type: ignore[no-untyped-call]


if __name__ == "__main__":
    minutes = float(sys.argv[1]) if sys.argv[1:] else 15.0
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as name:
        counts = count(Path(name), minutes)
    writes, reads = (counts[kind] / 2 / minutes * 60 for kind in ("write", "read"))
    cents = 100 * (writes * WRITE_USD + reads * READ_USD)
    print(f"For each machine and hour: {writes:,.0f} writes, {reads:,.0f} reads, {cents:.2f} cents")
