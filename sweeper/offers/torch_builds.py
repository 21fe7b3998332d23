"""The build of torch that a rented machine installs: PyPI's Linux wheel at this machine's version."""

import re
from dataclasses import dataclass
from importlib import metadata


@dataclass(frozen=True)
class Build:
    torch: str
    cuda: float
    capabilities: tuple[int, ...]
    arm: bool  # whether the wheel for Arm hosts has CUDA too

    def runs_on(self, capability: int) -> bool:
        """Code for one capability also runs on the later ones of its generation: sm_86 on sm_89."""
        return any(built // 10 == capability // 10 and built <= capability for built in self.capabilities)


# By the first release that has it: CUDA, capabilities, Arm.
_BUILDS = {
    (2, 11): (13.0, (75, 80, 86, 90, 100, 120), True),
    (2, 8): (12.8, (70, 75, 80, 86, 90, 100, 120), False),
    (2, 7): (12.6, (50, 60, 70, 75, 80, 86, 90), False),
    (2, 5): (12.4, (50, 60, 70, 75, 80, 86, 90), False),
    (0, 0): (12.1, (50, 60, 70, 75, 80, 86, 90), False),
}


def node_build(version: str | None = None) -> Build:
    """A local tag (`+cpu`, `+cu126`) says what this machine has, which is not what the node will get."""
    number = (version or metadata.version("torch")).partition("+")[0]
    release = tuple(int(part) for part in re.findall(r"\d+", number)[:2])
    return Build(number, *next(facts for first, facts in _BUILDS.items() if first <= release))
