"""Unpickles a checkpoint that a rented machine may have written, so that it cannot run code of its own.

A pickle can call whatever it names. Such a checkpoint may name only plain data types, the builders of arrays and
tensors, the project's own records, and what the state that was passed to `steps` names itself.
"""

import _compat_pickle
import dataclasses
import inspect
import io
import pickle
import re
import sys
import sysconfig
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import Any

from sweeper.trial.objects import Kind, kind_of

_DATA = re.compile(
    r"builtins:(bool|bytearray|bytes|complex|dict|float|frozenset|int|list|object|range|set|slice|str|tuple)"
    r"|collections:(Counter|OrderedDict|defaultdict|deque)|_codecs:encode|copyreg:_reconstructor"
    r"|functools:partial|types:SimpleNamespace|argparse:Namespace|pathlib(\._local)?:(Pure)?PosixPath"
    r"|datetime:(date|datetime|time|timedelta|timezone)|decimal:Decimal|fractions:Fraction"
    r"|numpy:(dtype|ndarray)|numpy\._?core\.(multiarray:(_reconstruct|scalar)|numeric:_frombuffer)"
    r"|torch:(Size|Tensor|device|b?float\d\w*|complex\d+|[qu]*int\d+|bool|per_(tensor|channel)_affine)"
    r"|torch\._utils:_rebuild_(tensor(_v\d)?|parameter(_with_state)?|sparse_tensor|qtensor"
    r"|device_tensor_from_(cpu_tensor|numpy))|torch\._tensor:_rebuild_from_type_v2"
    r"|torch\.nn\.parameter:Parameter|torch\.serialization:_get_layout|torch\.storage:UntypedStorage"
)


def is_from_elsewhere(checkpoint: Path) -> bool:
    """Return whether a rented machine has worked on this checkpoint's sweep, and this is the user's own copy.

    Which attempts were the machine's is not asked, since it writes the journals that would say.
    """
    folder = checkpoint.parents[4]  # runs/RUN/ATTEMPT/checkpoints/FILE
    if folder.parts[-3:] == (".sweeper", "node", "sweep"):
        return False
    orders = (path.read_bytes() for path in folder.glob("leases/*.jsonl") if len(path.suffixes) == 1)
    return any(not re.search(rb'"cloud": ?"ssh"', text.partition(b"\n")[0]) for text in orders)


def unpickler(own: list[Any]) -> type[pickle.Unpickler]:
    """Return an unpickler for a checkpoint of the objects `own`."""
    named = _named_by(own)

    def checked(found: Any, name: str) -> Any:
        if id(found) not in named and not _is_projects_record(found):
            raise pickle.UnpicklingError(
                f"a rented machine may have written it, and it would call {name}, which the state that is "
                "passed to steps() does not hold. It can be resumed on a rented machine"
            )
        return found

    def member(owner: Any, name: str) -> Any:
        """Stand in for `getattr`, by which pickle names methods, and which would lead to everything else."""
        checked(inspect.getattr_static(owner, name, None), name)
        return getattr(owner, name)

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            # Protocol 2 has Python 2's names.
            renamed = _compat_pickle.IMPORT_MAPPING.get(module, module), name
            module, name = _compat_pickle.NAME_MAPPING.get((module, name), renamed)
            if _DATA.fullmatch(f"{module}:{name}"):
                return super().find_class(module, name)
            found: Any = sys.modules.get(module)  # an import would run code
            for part in name.split("."):
                found = inspect.getattr_static(found, part, None)
            return member if found is getattr else checked(found, f"{module}.{name}")

    return Unpickler


def _named_by(own: list[Any]) -> dict[int, Any]:
    """Return the classes and functions that a pickle of these objects names, by id."""
    named = {}

    class Pickler(pickle.Pickler):
        def reducer_override(self, thing: Any) -> Any:
            if isinstance(thing, type) or inspect.isfunction(thing) or inspect.isbuiltin(thing):
                named[id(thing)] = thing
            elif inspect.ismethod(thing):
                return tuple, ([thing.__func__],)
            elif kind_of(thing) in (Kind.ARRAY, Kind.STATEFUL):
                return tuple, ()
            return NotImplemented

    with suppress(Exception):  # saving it will say what cannot be pickled
        Pickler(io.BytesIO(), protocol=2).dump(own)
    return named


def _is_projects_record(found: Any) -> bool:
    """Return whether this is a dataclass, named tuple or enum from the user's code."""
    if not (
        isinstance(found, type) and (dataclasses.is_dataclass(found) or issubclass(found, (tuple, Enum)))
    ):
        return False
    file = getattr(sys.modules.get(found.__module__), "__file__", None) or ""
    libraries = sysconfig.get_path("stdlib"), str(Path(__file__).parents[1])
    return bool(file) and "-packages/" not in file and not file.startswith(libraries)
