"""Evaluates an interpolation as OmegaConf's grammar does, without walking its parse tree for every run.

The tree is walked once, with a blank for the answer to each reference and call. Evaluating fills the blanks in.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from omegaconf.errors import InterpolationResolutionError
from omegaconf.grammar_visitor import GrammarVisitor

_BLANK = re.compile("\ud800(\\d+)\ud800")  # no text that was read as UTF-8 has this character


class _Blank(str):
    """Stands for an answer of any type. Within longer or quoted text it is a plain string, and so is the answer."""


@dataclass(frozen=True)
class Expression:
    steps: list[tuple[str, list[Any] | None]]  # a key to look up, or a resolver and its arguments
    result: Any

    @classmethod
    def of(cls, parsed: Any) -> "Expression":
        steps: list[tuple[str, list[Any] | None]] = []

        def blank(name: str, args: list[Any] | None) -> Any:
            steps.append((name, args))
            return _Blank(f"\ud800{len(steps) - 1}\ud800")

        visitor = GrammarVisitor(
            lambda key, memo: blank(key, None), lambda name, args, args_str: blank(name, list(args)), None
        )
        return cls(steps, visitor.visit(parsed))

    def value(self, look_up: Callable[[str], Any], call: Callable[[str, tuple[Any, ...]], Any]) -> Any:
        answers: list[Any] = []

        def in_name(blank: re.Match[str]) -> str:
            if isinstance(answer := answers[int(blank[1])], str):
                return answer
            raise InterpolationResolutionError(f"{answer!r} is part of a name, and is not text")

        for name, args in self.steps:
            name = _BLANK.sub(in_name, name)
            answers.append(look_up(name) if args is None else call(name, tuple(_filled(args, answers))))
        return _filled(self.result, answers)


def _filled(value: Any, answers: list[Any]) -> Any:
    if isinstance(value, _Blank):
        return answers[int(value[1:-1])]
    if isinstance(value, str):
        return _BLANK.sub(lambda blank: str(answers[int(blank[1])]), value)
    if isinstance(value, list):
        return [_filled(item, answers) for item in value]
    if isinstance(value, dict):
        return {key: _filled(item, answers) for key, item in value.items()}
    return value
