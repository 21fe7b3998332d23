"""Which heavy libraries the user's code imports, found without running it."""

import ast
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

from sweeper.model import Sweep

# Known to start no thread and touch no device on import. Others are imported by each attempt.
_SAFE = (
    *("numpy", "scipy", "pandas", "sklearn", "torch", "torchvision", "matplotlib", "hydra"),
    *("lightning", "pytorch_lightning", "torchmetrics", "timm"),
)
_WITH_PARTS = ("sklearn", "scipy", "torchvision")  # their slow parts load only when named
_ON_TORCH = {"torch", "torchvision", "lightning", "pytorch_lightning", "torchmetrics", "timm"}


def outside_imports(sweep: Sweep) -> set[str]:
    """Follows the project's own imports from the entry, or from the scripts that a command names."""
    root, argv = sweep.root, sweep.settings.command or []
    queue = [root / word for word in argv if word.endswith(".py") and (root / word).is_file()]
    modules = [word for flag, word in pairwise(argv) if flag == "-m"]
    modules += [name.partition(":")[0] for name in (sweep.settings.entry, sweep.settings.prepare) if name]
    queue += [file for module in modules for file in _files(root, module)]
    seen, found = set(queue), {module for module in modules if not any(_files(root, module))}
    while queue:
        file = queue.pop()
        for module, base in _imports(file, root):
            local = [*_files(base, module), *_files(file.parent, module)]
            queue += [path for path in local if path not in seen]
            seen.update(local)
            if not local and base == root:
                found.add(module)
    return found


def heavy_imports(sweep: Sweep) -> list[str]:
    found = {
        ".".join(module.split(".")[:2]) if top in _WITH_PARTS else top
        for module in outside_imports(sweep)
        if (top := module.partition(".")[0]) in _SAFE
    }
    if _ON_TORCH & {name.partition(".")[0] for name in found}:
        found |= {"torch", "torch._dynamo"}  # the first optimizer imports it, which takes seconds
    return sorted(name for name in found if find_spec(name.partition(".")[0]))


def _files(base: Path, module: str) -> Iterator[Path]:
    for part in filter(None, module.split(".")):
        base /= part
        yield from (path for path in (base / "__init__.py", base.with_name(f"{part}.py")) if path.is_file())


def _imports(file: Path, root: Path) -> Iterator[tuple[str, Path]]:
    try:
        tree = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name, root) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= len(file.parents):
            base = file.parents[node.level - 1] if node.level else root
            yield from ((f"{node.module or ''}.{alias.name}", base) for alias in node.names)
