"""Resolves interpolations in plain data, with OmegaConf's grammar.

OmegaConf's own containers take milliseconds a run, bound no growth, and cannot say what depends on what.
"""

import json
import re
import sys
from collections.abc import Callable, Collection
from datetime import datetime
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any

from omegaconf import grammar_parser
from omegaconf.errors import OmegaConfBaseException

from sweeper.config import tree
from sweeper.config.expanding import arguments
from sweeper.config.expressions import Expression
from sweeper.config.reading.files import MAX_EXPRESSION, MAX_NESTING, MAX_TEXT, MAX_VALUES, too_nested
from sweeper.config.reading.variables import Environment, is_secret
from sweeper.config.tree import ABSENT, WRITTEN, KeyPath, Tree
from sweeper.errors import SweeperError
from sweeper.model import (
    FROM,
    FROM_CHECKPOINT,
    FROM_DIR,
    ROOT,
    RUN_DIR,
    machine_placeholder,
    secret_placeholder,
)
from sweeper.store.literals import ARITHMETIC, LATER, pack, unpack

MASK = "<sweeper:masked>"  # in a run's id, stands for what must not change it
ENV = ("sweeper", "env")
# In `sweeper.env` these are read where the run is. Each shell has its own, which must not change an id.
_OF_THE_MACHINE = ("HOME", "PATH", "PYTHONPATH", "LD_LIBRARY_PATH")
_REFERENCE = re.compile(r"\$\{\.*\w+(?:\.\w+)*\}", re.ASCII)


class _Problem(Exception):
    pass


class _NoKey(_Problem):
    pass


@lru_cache(maxsize=4096)
def _parse(text: str, rule: str = "configValue") -> Expression:
    if len(text) > MAX_EXPRESSION or too_nested(text):
        raise _Problem("is past the limit on the length or nesting of an interpolation. Split it")
    mode = "DEFAULT_MODE" if rule == "configValue" else "VALUE_MODE"
    return Expression.of(grammar_parser.parse(text, rule, mode))


class Resolver:
    """Resolves one config's values. With `masked`, it gives the values that its id is made of: see `identity.py`."""

    def __init__(
        self,
        raw: Tree,
        world: Environment,
        supplies: Callable[[str], bool] = lambda name: False,
        masked: Collection[KeyPath] | None = None,
        extend: KeyPath | None = None,
        lenient: bool = False,
        lazy: bool = False,
    ) -> None:
        self._raw, self._world, self._supplies = raw, world, supplies
        self._masked, self._extend = masked, extend
        self._lenient = lenient  # a ??? in the run's config is left to the code
        self._lazy = lazy  # and so is a reference to no key, as Hydra leaves it
        self.missing: set[str] = set()
        self.sources: set[str] = set()  # what it has named under FROM
        self._known: dict[KeyPath, Any] = {}
        self._open: list[KeyPath] = []
        self.volatile = False  # it met something that is masked in ids
        self.interpolated = False
        self.values = self.characters = 0

    def config(self) -> Tree:
        return {key: self.value((key,)) for key in self._raw if key not in ("sweeper", "hydra")}

    def value(self, path: KeyPath) -> Any:
        try:
            value = self._resolve(tree.at(self._raw, path), path)
            return self._as_variables(value) if path == ENV and isinstance(value, dict) else value
        except RecursionError:
            problem = "starts a chain of interpolations that is past the limit. Shorten it"
            del self._open[1:]
        except OmegaConfBaseException as error:
            problem = f"has a broken interpolation ({str(error).splitlines()[0]}). Write ${{key}}"
        except _Problem as error:
            problem = str(error)
        key = tree.dotted(self._open[-1] if self._open else path)
        self._open.clear()
        raise SweeperError(
            f"{file_of(self._raw, key, self._world.source)}: {key} {problem}".rstrip(".")
            + ("" if problem.endswith("?") else ".")
        )

    def _as_variables(self, values: Tree) -> Tree:
        """Return `sweeper.env` with its numbers and booleans as text, spelled as a command would get them."""
        names = [name for name, value in values.items() if not isinstance(value, dict | list | None)]
        sources = [tree.at(self._raw, (*ENV, name)) for name in names]
        words = list(map(arguments.as_written, map(values.get, names), sources))
        as_command = self._raw | {"sweeper": {"command": sources}}
        return values | dict(zip(names, arguments.respelled(words, as_command), strict=True))

    def _resolve(self, node: Any, path: KeyPath) -> Any:
        self.values += 1
        kind = type(node)
        if self._masked and path in self._masked:
            if self._open and path == self._extend:
                raise _Problem(
                    f"depends on {tree.dotted(path)}, so a finished run cannot be continued with a higher one. "
                    "Remove sweeper.identity.extend, or give this key a value of its own"
                )
            return MASK
        if kind is dict:
            return {key: self._resolve(item, (*path, key)) for key, item in node.items()}
        if kind is list:
            return [self._resolve(item, (*path, index)) for index, item in enumerate(node)]
        if kind is not str:
            return node
        if node[:1] == WRITTEN:
            return tree.plain(node)
        if node == "???":
            if self._lenient and (self._open or [path])[0][0] not in ("sweeper", "hydra"):
                self.missing.add(tree.dotted(path))
                return LATER if self._open else node  # what refers to it is resolved when the code reads it
            self._open.append(path)
            raise _NoKey(f"is ???, and nothing sets it. Give it a value, as in {tree.dotted(path)}=VALUE")
        if "${" in node:
            return self._interpolate(node, path)
        self.characters += len(node)
        return node

    def _interpolate(self, text: str, path: KeyPath) -> Any:
        if path not in self._known:
            if path in self._open:
                loop = " -> ".join(map(tree.dotted, [*self._open[self._open.index(path) :], path]))
                raise _Problem(f"refers to itself ({loop}). Give one of these a value")
            self._open.append(path)
            self.interpolated = True
            value = pack(self._evaluate(text))
            self._known[path] = self._for_later(text) if _holds(value, LATER) else value
            self._open.pop()
        self._grow(self._known[path], path)
        return self._known[path]

    def _evaluate(self, text: str) -> Any:
        if _REFERENCE.fullmatch(text):  # a config may have thousands of these, and parsing is slow
            return self._reference(text[2:-1])
        return _parse(text).value(self._reference, self._call)

    def _for_later(self, text: str) -> str:
        """Mark text for the training process to resolve, where the arithmetic resolvers are named `sweeper.NAME`."""
        for name in ARITHMETIC:
            if f"${{{name}:" in text and not self._supplies(name):
                text = text.replace(f"${{{name}:", f"${{sweeper.{name}:")
        return LATER + text

    def _grow(self, value: Any, path: KeyPath, depth: int = 0) -> None:
        self.values += 1
        if isinstance(value, str):
            self.characters += len(value)
        elif isinstance(value, dict | list):
            for item in value.values() if isinstance(value, dict) else value:
                self._grow(item, path, depth + 1)
        if self.values > 2 * MAX_VALUES or self.characters > 2 * MAX_TEXT or depth > MAX_NESTING:
            self._open.append(path)
            raise _Problem(
                f"grows by interpolation past the limit of {MAX_VALUES:,} values, 4 MiB of text or "
                f"{MAX_NESTING} levels. Refer to less"
            )

    def _reference(self, key: str) -> Any:
        name = key.lstrip(".")
        ups = len(key) - len(name)
        here = self._open[-1]
        path = here[: len(here) - ups] if ups else ()
        node, resolved = tree.at(self._raw, path) if ups <= len(here) else ABSENT, False
        for part in filter(None, tree.split(name)):
            if not resolved and (isinstance(node, str) or (self._masked and path in self._masked)):
                node, resolved = self._resolve(node, path), True
            if isinstance(node, str) and node.startswith((LATER, MASK)):
                return f"{node}.{part}"
            if (found := tree.step(node, part)) is None:
                if self._lazy and self._lenient and self._open[0][0] not in ("sweeper", "hydra"):
                    self.missing.add(f"{key} (for {tree.dotted(here)})")
                    return LATER
                known = tree.keys({key: one for key, one in self._raw.items() if key != "hydra"})
                hint = tree.suggest(name, known, "Add that key, or correct the name")
                raise _NoKey(f"refers to ${{{key}}}, which the config does not have. {hint}")
            node, path = node[found], (*path, found)
        value = node if resolved else self._resolve(node, path)
        self._grow(value, here)
        return value

    def _call(self, name: str, args: tuple[Any, ...]) -> Any:
        built_in = _BUILT_IN.get(name)
        if name == "from" and ("from" in self._raw["hydra"] or not self._supplies(name)):
            built_in = Resolver._from
        ours = name in ARITHMETIC and self._open[-1][0] == "sweeper"
        if not built_in and not ours and self._supplies(name):
            return LATER
        if not built_in and name not in ARITHMETIC:
            known = [*ARITHMETIC, *_BUILT_IN]
            hint = tree.suggest(name, known, f"Register it in your code, or use one of {', '.join(known)}")
            raise _Problem(f"uses the resolver {name}, which does not exist. {hint}")
        needed = args[:1] if name in ("oc.env", "oc.select") else args  # a default is only handed on
        if _holds(needed, LATER) or _holds(needed, "<secret:") or _holds(needed, "<env:"):
            return LATER
        if _holds(needed, MASK):
            return f"{MASK}{name}{tree.canonical(pack(args))}"
        try:
            return built_in(self, *args) if built_in else _arithmetic(name, args)
        except (TypeError, ValueError, ArithmeticError, AttributeError) as error:
            reason = "the wrong number or kind of arguments" if isinstance(error, TypeError) else error
            shown = ",".join(map(str, args))[:100]
            raise _Problem(f"cannot work out ${{{name}:{shown}}}: {reason}. Correct its arguments") from None

    def _env(self, name: str, default: Any = ABSENT) -> Any:
        for_env = self._open[-1][:2] == ENV
        if for_env and name in _OF_THE_MACHINE:
            return machine_placeholder(name, "" if default in (ABSENT, None) else str(default))
        value = self._world.getenv(name)
        if value is None and self._supplies(f"${name}"):
            return LATER
        if self._is_the_nodes(name) and not (value and is_secret(name)):
            self.volatile = True  # a run has the same id on Slurm as elsewhere
            if self._masked is None or (value is None and default is ABSENT):
                given = None if default is ABSENT else "" if default is None else str(default)
                return machine_placeholder(name, given) if for_env else LATER
        if value is None and default is ABSENT:
            raise _Problem(f"reads ${name}, which is not set. Export it, or write ${{oc.env:{name},DEFAULT}}")
        if value is None and is_secret(name):
            self.volatile = True
            if self._masked is not None:
                return secret_placeholder(name)
        return value if value is not None or default is None else str(default)

    def _is_the_nodes(self, name: str) -> bool:
        """Say whether a variable is to be read in the job. Settings are needed before there is one."""
        for_the_run = self._open[0][0] not in ("sweeper", "hydra") or self._open[0][1:2] in (
            ("command",),
            ("env",),
        )
        return for_the_run and any(fnmatchcase(name, glob) for glob in self._world.node_variables)

    def _select(self, key: str, default: Any = None) -> Any:
        depth, lenient, self._lenient = len(self._open), self._lenient, False
        try:
            return self._reference(key)
        except _NoKey:
            del self._open[depth:]
            return default
        finally:
            self._lenient = lenient

    def _decode(self, text: str | None) -> Any:
        return None if text is None else _parse(text, "singleElement").value(self._reference, self._call)

    def _now(self, pattern: str) -> str:
        self.volatile = True
        if self._masked is not None:
            return f"{MASK}now"
        return datetime.fromisoformat(self._world.now).strftime(pattern)

    def _hydra(self, key: str) -> Any:
        if key in ("runtime.output_dir", "run.dir", "runtime.cwd"):
            return ROOT if key == "runtime.cwd" else RUN_DIR
        self.volatile = True
        return f"{MASK}{key}" if self._masked is not None else self._reference(f"hydra.{key}")

    def _sweeper(self, key: str) -> str:
        if key == "run_dir":
            return RUN_DIR
        if (kind := {"from_dir": FROM_DIR, "from_checkpoint": FROM_CHECKPOINT}.get(key)) is None:
            raise ValueError("there are only ${sweeper:run_dir}, from_dir and from_checkpoint")
        self.sources.add(name := f"{self._source()['name']}/{kind}")
        return f"{FROM}/{name}"

    def _source(self) -> Tree:
        if "from" not in self._raw["hydra"]:
            raise _Problem("refers to another sweep's run, and no sweep is named. Add --from SWEEP")
        return self._raw["hydra"]["from"]  # type: ignore[no-any-return]

    def _from(self, key: str) -> Any:
        source = self._source()
        value = tree.get(source["config"], key, source["params"].get(key, ABSENT))
        if value is ABSENT:
            known = [*tree.keys(source["config"]), *source["params"]]
            hint = tree.suggest(key, known, f"It has: {', '.join(list(dict.fromkeys(known))[:30])}")
            raise _NoKey(f"refers to ${{from:{key}}}, which the first sweep's config does not have. {hint}")
        for name in re.findall(r"<secret:([^>]+)>", str(value)):
            self._world.env[name] = secret_placeholder(name)
        return value

    def _python_version(self, level: str = "minor") -> str:
        return ".".join(map(str, sys.version_info[: ["major", "minor", "micro"].index(level) + 1]))


_BUILT_IN: dict[str, Callable[..., Any]] = {
    "oc.env": Resolver._env,
    "oc.select": Resolver._select,
    "oc.decode": Resolver._decode,
    "oc.create": lambda self, value: self._decode(value) if isinstance(value, str) else value,
    "oc.deprecated": lambda self, key, message="": self._reference(key),
    "oc.dict.keys": lambda self, key: unpack(list(self._reference(key).keys())),
    "oc.dict.values": lambda self, key: list(self._reference(key).values()),
    "now": Resolver._now,
    "hydra": Resolver._hydra,
    "sweeper": Resolver._sweeper,
    "python_version": Resolver._python_version,
}


def _arithmetic(name: str, args: tuple[Any, ...]) -> Any:
    numbers = [_number(arg) for arg in args]
    if name == "round" and any(abs(digits) > 300 for digits in numbers[1:]):
        raise ValueError("too many digits")
    result = ARITHMETIC[name](*numbers)
    float(result)  # an integer that overflows here would grow without bound
    return result


def _number(value: Any) -> Any:
    try:
        number = json.loads(value) if isinstance(value, str) else value  # `oc.env` gives text
    except ValueError:
        number = None
    if type(number) not in (int, float):
        raise ValueError(f"{value!r:.40} is not a number")
    return number


def _holds(value: Any, mark: str) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(_holds(item, mark) for item in (value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and mark in value


def file_of(raw: Tree, key: str, source: str) -> str:
    """Return the name of the file that set a key, or something within or around it."""
    origins: dict[str, str] = raw["hydra"].get("files", {})
    near = (
        name for one, name in origins.items() if f"{key}.".startswith(f"{one}.") or one.startswith(f"{key}.")
    )
    return origins.get(key) or next(near, source)
