"""Composes a config with Hydra, reading its files through `files.read`."""

import copy
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import CachingConfigRepository, ConfigRepository
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import OmegaConf
from omegaconf.errors import GrammarParseError, OmegaConfBaseException

from sweeper.config.expanding.axes import Axis
from sweeper.config.importers import submitit
from sweeper.config.importers.hydra_command import Place
from sweeper.config.reading import files
from sweeper.config.reading.files import MAX_VALUES
from sweeper.config.tree import Tree, dotted, merge, plain, suggest
from sweeper.errors import SweeperError
from sweeper.nested import leaves
from sweeper.store.folder import shown
from sweeper.store.literals import pack

# sweeper does the work of Hydra's launchers and sweepers, so a config that names one needs no plugin.
_PLUGIN = re.compile(r"hydra/(launcher|sweeper|sweeper/sampler)/(\w+)")
_UNUSED = re.compile(r"hydra/(help|hydra_help|job_logging|hydra_logging)/\w+")  # and slow to compose
_MAX_DEFAULTS = 500  # configs drawn in by `defaults:`


class Composer:
    """Composes one primary config with any overrides of its groups, and remembers the results."""

    def __init__(self, path: Path, primary: files.File, place: Place | None = None) -> None:
        self.path, self.name, self.place = path.absolute(), primary.name, place
        self._files = {self.path: primary}
        self._drawn: dict[Path, int] = {}  # the sizes of the files in the present composition
        self._typed = False
        self._composed: dict[tuple[tuple[str, ...], bool], Tree] = {}
        self._loader = _Loader(self)

    def compose(self, overrides: Sequence[str], partial: bool, register: Callable[[], bool]) -> Tree:
        """Return the composed config. With `partial`, a group that is still `???` is passed over.

        `register` is called when a config is missing, and says whether the project's code has now added any.
        """
        key = (tuple(overrides), partial)
        if key not in self._composed:
            try:
                self._composed[key] = self._compose(list(overrides), partial)
            except MissingConfigException as error:
                if self._typed or not register():
                    raise SweeperError(self._missing(error)) from None
                self._typed = True
                return self.compose(overrides, partial, register)
            except RecursionError:
                raise SweeperError(
                    f"{self.name}: its defaults include one another. Break the loop."
                ) from None
            except (HydraException, OmegaConfBaseException, ValueError, KeyError, AssertionError) as error:
                reason = " ".join(str(error).split()) or str(error.__cause__).partition("\n")[0]
                odd = next((one for one in (Path.cwd(), self.path.parent) if "${" in str(one)), None)
                if odd and isinstance(error.__cause__, GrammarParseError):
                    raise SweeperError(
                        f"{self.name}: Hydra reads the ${{ in {odd} as an interpolation. Rename that folder."
                    ) from None
                raise SweeperError(f"{self.name}: cannot compose its defaults. {reason}") from None
            if "???" not in self._loader.defaults:  # so the two are the same
                self._composed[key[0], False] = self._composed[key]
        return self._composed[key]

    def files_under(self, root: Path) -> tuple[str, ...]:
        """Return the files read so far that lie in `root`, relative to it."""
        paths = (path.parent.resolve() / path.name for path in self._files if path.is_file())
        return tuple(sorted(path.relative_to(root).as_posix() for path in paths if path.is_relative_to(root)))

    def search_path(self) -> Any:
        folders = self.place.folders if self.place else [self.path.parent]
        found = create_config_search_path(f"file://{folders[0]}" if folders else None)
        for folder in folders[1:]:
            found.prepend("app", f"file://{folder}", SearchPathQuery(provider="schema"))
        return found

    def placed(self, axis: Axis) -> Axis:
        """Return the axis with its glob expanded, and marked if it names a config group."""
        name = axis.key.partition("@")[0]
        repository = self._loader.repository
        values = axis.values
        group = repository.group_exists(name) and not any(isinstance(value, dict) for value in values)
        if axis.glob:
            values = Glob(*axis.glob).filter(repository.get_group_options(name))
            if not values:
                raise SweeperError(
                    f"{axis.where}: the glob for {axis.key} is empty: it matches no file in "
                    f"{shown(self.path.parent / name)}/. A glob chooses among a config group's options."
                )
        if group:  # the option in 18.yaml is "18"
            values = [str(one) if type(one) in (int, float) else one for one in plain(values)]
        return replace(axis, values=values, group=group or axis.key.startswith(("hydra.", "hydra/")), glob=[])

    def load(self, path: Path, config_path: str) -> tuple[Any, files.File]:
        if path not in self._files:
            self._files[path] = files.read(path)
        file = self._files[path]
        self._drawn[path] = file.values
        _check_size(self.name, file.name, sum(self._drawn.values()))  # before OmegaConf spends seconds on it
        data = file.data
        if isinstance(data, str | int | float) or (isinstance(data, list) and path == self.path):
            raise SweeperError(f"{file.name} holds no keys. A config is lines of key: value.")
        data = submitit.as_typed(data, config_path, file.text)
        if self._typed or config_path.startswith("hydra/"):
            data = plain(data)
        elif isinstance(data, dict):
            data = data | {key: plain(data[key]) for key in ("hydra", "defaults") if key in data}
        if isinstance(data, dict) and isinstance(data.get("sweeper"), dict) and path != self.path:
            data = data | {"sweeper": {key: one for key, one in data["sweeper"].items() if key != "name"}}
        if self._typed and path == self.path:  # a structured config has no room for it
            data = {key: one for key, one in data.items() if key != "sweeper"}
        try:
            return OmegaConf.create(data), file
        except GrammarParseError as error:
            raise SweeperError(
                f"{file.name}: {error.full_key} has a broken interpolation ({str(error).splitlines()[0]}). "
                "Write ${key} or ${resolver:a,b}; for the text itself, write \\${."
            ) from None

    def _compose(self, overrides: list[str], partial: bool) -> Tree:
        self._drawn = {}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            mode = RunMode.MULTIRUN if partial else RunMode.RUN
            config = self._loader.load_configuration(
                self.place.name if self.place else self.path.stem, overrides, mode
            )
        tree: Tree = pack(OmegaConf.to_container(config, enum_to_str=True))
        for unused in ("help", "hydra_help", "hydra_logging", "job_logging"):
            tree["hydra"].pop(unused, None)
        del tree["hydra"]["runtime"]["config_sources"], tree["hydra"]["runtime"]["cwd"]
        if self._typed:
            tree["sweeper"] = merge(
                tree.get("sweeper"), pack(self._files[self.path].data.get("sweeper") or {})
            )
        tree["hydra"]["files"] = self._loader.origins
        return tree

    def _missing(self, error: MissingConfigException) -> str:
        group, _, option = (error.missing_cfg_file or "").rpartition("/")
        options = self._loader.repository.get_group_options(group)
        hint = suggest(
            option, options, f"The options are: {', '.join(options)}." if options else "Create it."
        )
        wanted = shown(self.path.parent / f"{error.missing_cfg_file}.yaml")
        return f"{self.name}: {group or 'defaults'} names {option}, and there is no {wanted}. {hint}"


def _check_size(source: str, newest: str, values: int) -> None:
    if values > MAX_VALUES:
        raise SweeperError(
            f"{source}: with {newest}, its defaults pass the limit of {MAX_VALUES:,} values. "
            "Keep data in a file of its own."
        )


class _Files(FileConfigSource):
    def __init__(self, source: Any, composer: Composer) -> None:
        super().__init__(source.provider, source.path)
        self._composer = composer

    def _file(self, config_path: str) -> Path:
        if self.provider == "main" and not self._composer.place and config_path == self._composer.path.stem:
            return self._composer.path
        return Path(
            self.path, config_path if config_path.endswith((".yaml", ".yml")) else f"{config_path}.yaml"
        )

    def is_config(self, config_path: str) -> bool:
        path = self._file(config_path)
        return path == self._composer.path or path.is_file()

    def load_config(self, config_path: str) -> ConfigResult:
        config, file = self._composer.load(self._file(config_path), config_path)
        header = self._get_header_dict(file.text[:512]) | {"file": file.name, "values": str(file.values)}
        return ConfigResult(self.provider, self.full_path(), config, header)


class _Repository(ConfigRepository):
    def __init__(self, composer: Composer) -> None:
        self._composer = composer
        super().__init__(composer.search_path())

    def __deepcopy__(self, memo: Any) -> "_Repository":
        return copy.copy(self)

    def initialize_sources(self, config_search_path: Any) -> None:
        super().initialize_sources(config_search_path)
        self.sources = [
            _Files(one, self._composer) if one.scheme() == "file" else one for one in self.sources
        ]

    def config_exists(self, config_path: str) -> bool:
        stood_in = _PLUGIN.fullmatch(config_path) or _UNUSED.fullmatch(config_path)
        return bool(stood_in) or super().config_exists(config_path)

    def group_exists(self, config_path: str) -> bool:
        return config_path == "hydra/sweeper/sampler" or super().group_exists(config_path)

    def load_config(self, config_path: str) -> ConfigResult | None:
        unused = _UNUSED.fullmatch(config_path)
        result = None if unused else super().load_config(config_path)
        if result is None and (unused or _PLUGIN.fullmatch(config_path)):
            defaults = OmegaConf.create([{"sampler": "tpe"}] if config_path == "hydra/sweeper/optuna" else [])
            own = OmegaConf.create(submitit.STAND_INS.get(config_path, {}))
            result = ConfigResult("sweeper", "", own, {"package": None})
            result.defaults_list = self._create_defaults_list(config_path, defaults)
        return result


class _Counting(CachingConfigRepository):
    loads = 0
    name = ""

    def load_config(self, config_path: str) -> ConfigResult | None:
        self.loads += 1
        if self.loads > 3 * _MAX_DEFAULTS:  # Hydra asks for each config up to three times
            raise SweeperError(
                f"{self.name}: its defaults draw in more than the limit of {_MAX_DEFAULTS} configs. "
                f"Look for a loop or a repeat near {config_path}."
            )
        return super().load_config(config_path)


class _Loader(ConfigLoaderImpl):
    def __init__(self, composer: Composer) -> None:
        self.repository = _Repository(composer)
        self.config_search_path = composer.search_path()
        self.origins: dict[str, str] = {}  # the group file behind each key that may need a message
        self.defaults = ""  # every defaults list that was read
        self._name = composer.name
        self._values = 0

    def _parse_overrides_and_create_caching_repo(self, config_name: str | None, overrides: list[str]) -> Any:
        self.origins, self.defaults, self._values = {}, "", 0
        parsed = OverridesParser.create().parse_overrides(overrides)
        repository = _Counting(self.repository)
        repository.name = self._name
        self._process_config_searchpath(config_name, parsed, repository)
        self.repository.sources = repository.get_sources()  # groups may lie on hydra.searchpath
        return parsed, repository

    def _load_single_config(self, default: Any, repo: Any) -> ConfigResult:
        result = super()._load_single_config(default, repo)
        if name := result.header.get("file"):
            self.defaults += str(result.defaults_list)
            self._values += int(result.header["values"] or 0)
            _check_size(self._name, name, self._values)  # a file may be placed many times
            for path, value in leaves(OmegaConf.to_container(result.config)):
                if (
                    path[:1] == ("sweeper",)
                    or path[:2] == ("hydra", "sweeper")
                    or "${" in str(value)
                    or "???" in str(value)
                ):
                    self.origins[dotted(path)] = name
        return result
