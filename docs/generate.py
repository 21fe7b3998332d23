"""Writes docs/reference/ from the code: `make reference`.

A setting's description is the string that follows its field. It is read from the source here, so that
loading the settings costs nothing more. A command's is its docstring, of which `--help` shows only the part
before the form feed.
"""

import ast
import inspect
import json
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import typer
from pydantic import SecretStr
from pydantic.fields import FieldInfo

import sweeper
from sweeper.app import regrid
from sweeper.cli.commands import app
from sweeper.report.loaded import BestConfig, FinishedRun, Loaded
from sweeper.settings import Settings
from sweeper.settings.base import Section, seconds
from sweeper.settings.cloud import CLOUDS, cloud_name

FOLDER = Path(__file__).parent / "reference"

_SETTINGS_INTRO = """
Settings go in a config's `sweeper:` section, or on the command line with that prefix.
Only `entry` or `command` is required.

```yaml
sweeper:
  entry: train:main
  grid: {lr: [0.01, 0.1]}
  metric: {name: val_loss, goal: minimize}    # or: sweeper run sweep.yaml sweeper.metric.name=val_loss
```

A duration needs a unit: `30s`, `5m`, `1h30m`, `2d`. A setting has one value for the whole sweep, unless
its description says that it may differ between runs, which it does by interpolation.
`name` and `wandb` take the first run's values.
"""

_COMMANDS_INTRO = """
`sweeper COMMAND --help` gives a short form of each entry. `sweeper --version` prints the version, and
`sweeper --install-completion` teaches bash, zsh or fish the commands, their flags and your sweeps' names.

## Naming sweeps and runs

SWEEP is a name under `sweeps/`, or a folder. RUN is any number of these words:

| Word | Runs |
|---|---|
| `3f9a` | The one whose id starts so |
| `lr=0.1`, `lr=0.1,0.2`, `lr!=0.1` | Those with, or without, these values |
| `'loss<0.5'`, `'time>=600'`, `loss=nan` | Those that meet the condition |
| `waiting`, `running`, `done`, `pruned`, `failed` | Those in this state |
| `best` | Those of the config that is ranked first. With a tie, a front or no known goal, it is an error |

A key is a varied key, where `lr` will do for `optim.lr`; else `id`, `state`, `step`, `attempts`, `time` in seconds or
`cost` in dollars; else a metric; else any key of the config. Several ids, states or values of one key add up.
Other words narrow the choice, and one that matches nothing is an error.

## Where a sweep runs

Without a flag such as `--local`, a sweep runs on Slurm or SSH hosts if its config has `slurm:` or `hosts:`; with both,
give a flag. Otherwise it rents if the config has `cloud:` and an account is set up. Otherwise it runs here.
A sweep's name brings the flag that it was last run with, unless another is given. It never brings `--yes`.

## Exit status

| Status | Meaning |
|---|---|
| 0 | All is done |
| 1 | Some runs failed |
| 2 | The input or the set-up is wrong |
| 3 | It is unfinished, for want of budget, capacity or disk |
| 130 | It was interrupted |

## JSON

With `--json`, standard output holds one JSON document and nothing else. NaN and infinities are null, and a failure is
`{"error": MESSAGE}`. Each command's entry lists its fields.
"""

_PYTHON_INTRO = """
After `import sweeper`, training code may call `steps`, `log` and `run_dir`. All three are optional, and work outside a
sweep too. `run` and `load` are for notebooks and scripts. A mistake in the input raises `sweeper.SweeperError`.
"""

_NOUNS: dict[object, tuple[str, str]] = {
    str: ("a string", "strings"),
    SecretStr: ("a URL", "URLs"),
    bool: ("`true` or `false`", "booleans"),
    int: ("a whole number", "whole numbers"),
    float: ("a number", "numbers"),
    dict: ("a mapping", "mappings"),
    seconds: ("a duration", "durations"),
}
_BOUNDS = {"gt": "above", "ge": "from", "le": "to"}


@dataclass(frozen=True)
class Setting:
    key: str  # dotted, without `sweeper.`
    field: FieldInfo
    description: str


def settings(section: type[Section] = Settings, prefix: str = "") -> Iterator[Setting]:
    """Yield every setting, each before those that it holds. Raise if one has no description."""
    descriptions = _attribute_docstrings(section)
    for name, field in section.model_fields.items():
        if not descriptions.get(name):
            raise ValueError(f"{section.__name__}.{name} has no description. Write a string under the field.")
        yield Setting(prefix + name, field, descriptions[name])
        if inner := _section_in(field.annotation):
            yield from settings(inner, f"{prefix}{name}.")


def _definition(owner: type) -> ast.ClassDef:
    definition = ast.parse(inspect.getsource(owner)).body[0]
    assert isinstance(definition, ast.ClassDef)
    return definition


def _attribute_docstrings(owner: type) -> dict[str, str]:
    found = {}
    for pair in pairwise(_definition(owner).body):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                found[name] = inspect.cleandoc(text)
    return found


def _section_in(annotation: Any) -> type[Section] | None:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(_section_in, get_args(annotation))), None)


def _marks(metadata: Iterable[Any]) -> list[Any]:
    """Return an annotation's validators and bounds, with those inside a `Field`."""
    return [mark for item in metadata for mark in (item.metadata if isinstance(item, FieldInfo) else [item])]


def accepted(annotation: Any, metadata: Sequence[Any] = (), plural: bool = False) -> str:
    """Say in words which values a type takes."""
    origin, args = get_origin(annotation), get_args(annotation)
    marks = _marks(metadata)
    validators = [getattr(mark, "func", None) for mark in marks]
    if origin is Annotated:
        return accepted(args[0], [*metadata, *args[1:]], plural)
    if origin in (Union, UnionType):
        return _one_of([accepted(arg, metadata, plural) for arg in args if arg is not NoneType])
    if origin is Literal or cloud_name in validators:
        return _one_of([f"`{_yaml(choice)}`" for choice in args or CLOUDS])
    if origin is list:
        return f"{'lists' if plural else 'a list'} of {accepted(args[0], plural=True)}"
    kind = seconds if seconds in validators else dict if _section_in(annotation) else origin or annotation
    bounds = [
        f"{word} {getattr(mark, name)}"
        for name, word in _BOUNDS.items()
        for mark in marks
        if hasattr(mark, name)
    ]
    words = " ".join([_NOUNS[kind][plural], *bounds])
    return words.replace("above 0", "from 1") if kind is int else words


def _one_of(choices: Sequence[str]) -> str:
    return " or ".join(filter(None, [", ".join(choices[:-1]), choices[-1]]))


def _yaml(value: object) -> str:
    return value if isinstance(value, str) and re.fullmatch(r"[\w./]+", value) else json.dumps(value)


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return " Required."
    value = field.get_default(call_default_factory=True)
    if value in (None, [], {}):
        return ""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if accepted(field.annotation, field.metadata).startswith("a duration"):
        value = f"{value}s" if value % 60 else f"{value // 60}m"
    return f" Default: `{_yaml(value)}`."


def anchor(title: str) -> str:
    """Return the fragment that GitHub gives a heading."""
    return re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")


def _links(titles: Iterable[str]) -> str:
    return ", ".join(f"[`{title}`](#{anchor(title)})" for title in titles)


def _page(title: str, *blocks: str) -> str:
    notice = "<!-- Generated from the code by `make reference`. Edit the docstrings, not this page. -->"
    return "\n\n".join(filter(None, (block.strip() for block in (f"# {title}", notice, *blocks)))) + "\n"


def settings_page() -> str:
    every = list(settings())
    sections = [one for one in every if "." not in one.key and _section_in(one.field.annotation)]
    general = [one for one in every if "." not in one.key and one not in sections]
    keys = [one.key for one in every]

    def described(setting: Setting) -> str:
        # A plain word such as `time` may be a value, so only a name with a dot or an underscore is linked.
        return re.sub(
            r"`(\w+[._][\w.]+)`",
            lambda name: _links([name[1]]) if name[1] in keys else name[0],
            setting.description,
        )

    def entry(setting: Setting) -> str:
        takes = accepted(setting.field.annotation, setting.field.metadata)
        return f"### {setting.key}\n\n*{takes[0].upper()}{takes[1:]}.{_default(setting.field)}*\n\n{described(setting)}"

    blocks = [
        _SETTINGS_INTRO,
        f"**General:** {_links(sorted(one.key for one in general))}",
        f"**Sections:** {_links(one.key for one in sections)}",
        "## General",
        *map(entry, general),
    ]
    for section in sections:
        blocks += [f"## {section.key}", described(section)]
        blocks += [entry(one) for one in every if one.key.startswith(f"{section.key}.")]
    return _page(
        "Settings",
        *blocks,
        "## Changing a running sweep",
        f"When you type `run` again, a running sweep takes up a change in: {_links(sorted(regrid.APPLIED))}. "
        "Attempts that are under way keep their limits. It cannot change the program that `command` starts, "
        "drop `resume_args`, go from no GPU to one or back, or raise `resources.per_gpu` above 32.",
        f"It keeps its own, and warns of that, for: {_links(sorted(regrid.KEPT))}.",
        "A change in any other setting is refused with status 2. Stop the sweep first.",
    )


def commands() -> dict[str, Any]:
    """Return Click's commands by name. Their type is not named, as newer releases of Typer keep it private."""
    group: Any = typer.main.get_command(app)
    return dict(group.commands)


def _options(command: Any) -> dict[str, str]:
    """Return the meaning of each option that `--help` shows, by its spelling."""
    found = {}
    for option in command.params:
        if option.param_type_name == "option" and not option.hidden:
            if not option.help:
                raise ValueError(f"{command.name} {option.opts[0]} has no help.")
            spelling = ", ".join(sorted([*option.opts, *option.secondary_opts], key=len))
            has_default = option.default is not None and not option.is_flag and option.show_default
            default = f" Default: `{option.default}`." if has_default else ""
            found[f"{spelling} {option.metavar or ''}".strip()] = option.help + default
    return found


def _command_entry(command: Any, run: Any) -> list[str]:
    arguments = [argument.metavar for argument in command.arguments]
    options = _options(command)
    usage = ["sweeper", command.name, *(["[OPTIONS]"] if options else []), *arguments]
    summary, _, details = command.help.partition("\f")
    # Several commands take a config and nearly all of `run`'s options, which are listed only once.
    is_like_run = command is not run and run.arguments[0].metavar in arguments
    shared = [spelling for spelling, _ in options.items() & _options(run).items()] if is_like_run else []
    rows = [f"| `{spelling}` | {text} |" for spelling, text in options.items() if spelling not in shared]
    as_run = ", ".join(
        f"`{spelling.rpartition(', ')[2].split()[0]}`" for spelling in options if spelling in shared
    )
    return [
        f"## {command.name}",
        f"```text\n{' '.join(usage)}\n```",
        summary,
        "\n".join(["| Option | Meaning |", "|---|---|", *rows]) if rows else "",
        f"It takes these as [`run`](#run) does: {as_run}." if shared else "",
        details,
    ]


def commands_page() -> str:
    every = commands()
    entries = [block for command in every.values() for block in _command_entry(command, every["run"])]
    return _page("Commands", _links(every), _COMMANDS_INTRO, *entries)


def _function_entry(heading: str, function: Any) -> list[str]:
    """Return a function's or a property's heading, its signature as the source spells it, and its docstring."""
    if not (text := inspect.getdoc(function)):
        raise ValueError(f"{heading.lstrip('# ')} has no docstring.")
    if isinstance(function, property):
        return [heading, text]
    source = textwrap.dedent(inspect.getsource(function))
    signature = source[source.index("def ") : source.index(':\n    """')]
    return [heading, f"```text\n{re.sub(r'^def |self,? ?', '', signature)}\n```", text]


def python_page() -> str:
    blocks = [_PYTHON_INTRO]
    for name, function in vars(sweeper).items():
        if name in sweeper.__all__ and inspect.isfunction(function):
            blocks += _function_entry(f"## {name}", function)
    for owner in (Loaded, BestConfig, FinishedRun):
        blocks += [f"## {owner.__name__}", ast.get_docstring(_definition(owner)) or ""]
        for name, member in vars(owner).items():
            if not name.startswith("_") and (inspect.isfunction(member) or isinstance(member, property)):
                blocks += _function_entry(f"### {owner.__name__}.{name}", member)
    return _page("Python", *blocks)


def pages() -> dict[Path, str]:
    return {
        FOLDER / "settings.md": settings_page(),
        FOLDER / "commands.md": commands_page(),
        FOLDER / "python.md": python_page(),
    }


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
