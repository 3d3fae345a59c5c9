"""The `commands` directive, which generates the command reference from the Typer application."""

from collections.abc import Iterator
from typing import Any

import typer
from docutils.nodes import Node
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective

from fieldcast.cli.main import app


def iter_help_lines(command: Any, context: typer.Context) -> Iterator[str]:
    """Yield the help of `command` and of its subcommands as Markdown lines."""
    yield from (f"## {context.command_path}", "", command.help or "", "")
    yield from ("```text", " ".join([context.command_path, *command.collect_usage_pieces(context)]), "```", "")
    yield from ("| argument or option | meaning |", "|---|---|")
    for usage, description in filter(None, (parameter.get_help_record(context) for parameter in command.params)):
        yield "| " + " | ".join(cell.replace("|", r"\|") for cell in (f"`{usage}`", description)) + " |"
    yield from ("", command.epilog or "", "")
    for name, subcommand in sorted(getattr(command, "commands", {}).items()):
        yield from iter_help_lines(subcommand, typer.Context(subcommand, context, name))


class CommandsDirective(SphinxDirective):
    """Insert the reference of all commands."""

    def run(self) -> list[Node]:
        self.env.note_reread()  # the content depends on the code, not on the source file
        root = typer.main.get_command(app)
        text = "\n".join(iter_help_lines(root, typer.Context(root, info_name="fieldcast")))
        return self.parse_text_to_nodes(text, allow_section_headings=True)


def setup(sphinx: Sphinx) -> dict[str, bool]:
    sphinx.add_directive("commands", CommandsDirective)
    return {"parallel_read_safe": True}
