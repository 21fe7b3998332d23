"""Follows the imports of the user's code without running it."""

import ast
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from pathlib import Path

from sweeper.model import Sweep
from sweeper.project.interpreter import Interpreter

# Known to start no thread and touch no device on import. Others are imported by each attempt.
_SAFE = (
    *("numpy", "scipy", "pandas", "sklearn", "torch", "torchvision", "matplotlib", "hydra"),
    *("lightning", "pytorch_lightning", "torchmetrics", "timm"),
)
_WITH_PARTS = ("sklearn", "scipy", "torchvision")  # their slow parts load only when named
_ON_TORCH = {"torch", "torchvision", "lightning", "pytorch_lightning", "torchmetrics", "timm"}


def follow_imports(
    starts: Iterable[Path], bases: Sequence[Path], package: Path | None = None, most: float = math.inf
) -> tuple[dict[Path, bytes], set[str]]:
    """Return the files that `starts` lead to, with their source, and the imported names that lie elsewhere.

    A name is looked up under `bases`, beside the file that imports it, and in `package` if it starts with its name.
    """
    queue, sources, outside = list(starts), dict[Path, bytes](), set[str]()
    for file in queue:
        if file in sources or len(sources) >= most:
            continue
        sources[file] = b""
        with suppress(OSError):
            sources[file] = file.read_bytes()
        for level, module in _imports(sources[file]):
            top = module.partition(".")[0]
            if level:
                places = list(file.parents[level - 1 : level])
                queue += [path for place in places if (path := place / "__init__.py").is_file()]
            elif top == "sweeper":  # In a checkout it lies beside the project, and is still no part of it.
                places = []
            else:
                places = [*bases, file.parent, *([package.parent] if package and top == package.name else [])]
            local = [path for place in dict.fromkeys(places) for path in _files(place, module)]
            queue += local
            if not local and not level:
                outside.add(module)
    return sources, outside


def outside_imports(sweep: Sweep) -> set[str]:
    """Return what the entry, `prepare` or a command's scripts import from outside the project, at any depth."""
    root, argv = sweep.root, sweep.settings.command or []
    starts = [root / word for word in argv if word.endswith(".py") and (root / word).is_file()]
    modules = [word for flag, word in pairwise(argv) if flag == "-m"]
    modules += [name.partition(":")[0] for name in (sweep.settings.entry, sweep.settings.prepare) if name]
    starts += [file for module in modules for file in _files(root, module)]
    return follow_imports(starts, [root])[1] | {module for module in modules if not any(_files(root, module))}


def heavy_imports(sweep: Sweep, python: Interpreter) -> list[str]:
    """Return the slow libraries that the code uses and that are safe to import before forking."""
    found = {
        ".".join(module.split(".")[:2]) if top in _WITH_PARTS else top
        for module in outside_imports(sweep)
        if (top := module.partition(".")[0]) in _SAFE
    }
    if _ON_TORCH & {name.partition(".")[0] for name in found}:
        found |= {"torch", "torch._dynamo"}  # the first optimizer imports it, which takes seconds
    installed = python.locate({name.partition(".")[0] for name in found})
    return sorted(name for name in found if name.partition(".")[0] in installed)


def _files(base: Path, module: str) -> Iterator[Path]:
    for part in filter(None, module.split(".")):
        base /= part
        yield from (path for path in (base / "__init__.py", base.with_name(f"{part}.py")) if path.is_file())


@lru_cache(maxsize=1024)
def _imports(source: bytes) -> tuple[tuple[int, str], ...]:
    """Return each imported name with its count of leading dots. A file that does not parse imports nothing."""
    try:
        with warnings.catch_warnings(action="ignore"):
            nodes: list[ast.AST] = [ast.parse(source)]
    except (SyntaxError, ValueError, RecursionError):
        return ()
    found = []
    for node in nodes:
        if isinstance(node, ast.Import):
            found += [(0, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            found += [(node.level, f"{node.module or ''}.{alias.name}") for alias in node.names]
        else:  # Expressions hold no imports, and are most of a file.
            nodes += (child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.expr))
    return tuple(found)
