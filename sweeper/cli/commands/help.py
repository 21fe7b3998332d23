"""Lays out a command's `--help`."""

from typing import Any

from typer.core import TyperArgument, TyperCommand


class PlainCommand(TyperCommand):
    """Spells each argument as its metavar does. Typer would add braces, more dots and Python's types."""

    @property
    def arguments(self) -> list[TyperArgument]:
        return [param for param in self.params if isinstance(param, TyperArgument)]

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(str(argument.metavar) for argument in self.arguments)]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        options = (param for param in self.get_params(ctx) if param not in self.arguments)
        sections = {
            "Arguments": [(argument.metavar, argument.help or "") for argument in self.arguments],
            "Options": [row for option in options if (row := option.get_help_record(ctx))],
        }
        for title, rows in sections.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)
