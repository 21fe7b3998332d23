"""Which CUDA builds each release of torch has, and which of them a driver and a GPU can run.

The figures are those of the compatibility matrix in PyTorch's RELEASE.md. This also runs on a rented machine
before anything is installed, so it uses only the standard library.
"""

import re
from dataclasses import dataclass
from importlib import metadata

# PyPI's build comes first. The others are on PyTorch's own index.
_RELEASES = {
    (2, 14): (13.0, 13.2, 12.6),
    (2, 13): (13.0, 13.2, 12.6),
    (2, 12): (13.0, 13.2, 12.6),
    (2, 11): (13.0, 12.8, 12.6),
    (2, 10): (12.8, 13.0, 12.6),
    (2, 9): (12.8, 13.0, 12.6),
    (2, 8): (12.8, 12.9, 12.6),
    (2, 7): (12.6, 12.8),
    (2, 6): (12.4, 12.6),
    (2, 5): (12.4, 12.1),
    (2, 4): (12.1, 12.4),
}
_NEWEST = max(_RELEASES)
_RUNTIME = re.compile(r"(?:cuda-toolkit(?:\[[^]]*\])?|nvidia-cuda-runtime(?:-cu\d+)?) *\(?== *(\d+\.\d+)")


def _capabilities(cuda: float) -> tuple[int, ...]:
    """Return the compute capabilities that torch has code for when it is built on this CUDA."""
    if cuda >= 13:
        return 75, 80, 86, 90, 100, 120
    return (70, 75, 80, 86, 90, 100, 120) if cuda >= 12.8 else (50, 60, 70, 75, 80, 86, 90)


def has_code_for(cuda: float, capability: int) -> bool:
    """Return whether a build runs on a GPU. Code for sm_86 also runs on the later sm_89."""
    return any(built // 10 == capability // 10 and built <= capability for built in _capabilities(cuda))


def runs(cuda: float, driver_cuda: float, capability: int) -> bool:
    """Return whether a machine can run a build. A driver runs every CUDA of its own major version."""
    return int(cuda) <= int(driver_cuda) and has_code_for(cuda, capability)


def driver_cuda(number: int) -> float:
    """Return the CUDA version that the driver reports as a number: 12080 is 12.8."""
    return round(number // 1000 + number % 1000 / 100, 1)


def cuda_in(requirements: str) -> float | None:
    """Return the CUDA version that a list of pinned requirements, such as torch's own, brings with it."""
    found = _RUNTIME.search(requirements)
    return float(found[1]) if found else None


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", version)[:2])


def alternatives(version: str, driver_cuda: float, capability: int) -> list[float]:
    """List the CUDA builds of this version to try on a machine, the nearest to its driver first.

    For a release that is not in the table every known CUDA is listed, and the index says which exist.
    """
    release = _release(version)
    own = next((builds for known, builds in _RELEASES.items() if known == release), (13.0, 12.9, 12.8, 12.6))
    usable = [cuda for cuda in own if runs(cuda, driver_cuda, capability)]
    return sorted(usable, key=lambda cuda: (cuda > driver_cuda, abs(driver_cuda - cuda)))


@dataclass(frozen=True)
class Build:
    """The torch that a rented machine is asked to install: this computer's version."""

    torch: str
    cudas: tuple[float, ...]  # of its builds, the usual one first
    known: bool = True  # False: it is not in the table, and `cudas` is the least driver for PyPI's build

    @property
    def capabilities(self) -> tuple[int, ...]:
        return _capabilities(self.cudas[0])

    @property
    def arm(self) -> bool:
        """Return whether PyPI's wheel for Arm hosts has CUDA too."""
        return self.cudas[0] >= 13

    def runs_on(self, capability: int) -> bool:
        return has_code_for(self.cudas[0], capability)

    def least_cuda(self, capability: int | None = None) -> float:
        """Return the oldest driver, as the newest CUDA that it supports, to ask a provider for."""
        fitting = [cuda for cuda in self.cudas if capability is None or has_code_for(cuda, capability)]
        return min(fitting or self.cudas)


def node_build(version: str | None = None) -> Build:
    """Describe this computer's torch. A local tag such as `+cpu` is dropped, as a machine gets its own build."""
    number = (version or metadata.version("torch")).partition("+")[0]
    for release, builds in _RELEASES.items():
        if release == _release(number):
            return Build(number, builds)
    # A CUDA wheel names its own CUDA. On a Mac or with a CPU build, nothing does.
    here = None if version else cuda_in("\n".join(metadata.requires("torch") or []))
    # A driver runs every CUDA of its own major version. CUDA 12's minor ones differ in their GPUs.
    cuda = here or _RELEASES[_NEWEST][0]
    return Build(number, (float(int(cuda)) if cuda >= 13 else cuda,), known=False)
