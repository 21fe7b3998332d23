"""Writes a config as YAML that `files.read` reads back unchanged, with each number spelled as it was."""

import re
from pathlib import PurePath
from typing import Any

import yaml
from omegaconf._utils import get_yaml_loader

from sweeper.config import tree
from sweeper.config.tree import Tree
from sweeper.model import RUN_DIR
from sweeper.store.literals import unpack

_TAG = "tag:yaml.org,2002:"


class _Dumper(yaml.SafeDumper):
    yaml_implicit_resolvers = get_yaml_loader().yaml_implicit_resolvers  # so that the text 1e-3 is quoted

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)

    def text(self, text: str) -> yaml.Node:
        value, spelling = tree.plain(text), tree.spelling(text)
        if spelling is None:
            text = text.replace(RUN_DIR, "${sweeper:run_dir}")
            is_date = re.match(r"\d{4}-\d", text)  # to other readers of YAML
            return self.represent_scalar(f"{_TAG}str", text, "'" if is_date else None)
        if isinstance(value, str):  # the text ???, which bare would be a missing value
            return self.represent_str(f"${{oc.decode:\"'{value}'\"}}")
        return self.represent_scalar(f"{_TAG}{type(value).__name__}", spelling)

    def items(self, items: list[Any]) -> yaml.Node:
        is_flat = not any(isinstance(item, dict) for item in items)
        return self.represent_sequence(f"{_TAG}seq", items, flow_style=is_flat)

    def path(self, path: PurePath) -> yaml.Node:
        return self.represent_sequence(f"{_TAG}python/object/apply:pathlib.Path", [str(path)])


_Dumper.add_representer(str, _Dumper.text)
_Dumper.add_representer(list, _Dumper.items)
_Dumper.add_multi_representer(PurePath, _Dumper.path)


def dump(document: Tree) -> str:
    return yaml.dump(
        unpack(document),
        Dumper=_Dumper,
        sort_keys=False,
        allow_unicode=True,
        default_flow_style=False,
        width=2**20,
    )
