"""The `options` directive, which generates a table from a group of option definitions."""

from docutils.nodes import Node
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective

from fieldcast.core.options import FIT_OPTIONS, FORMAT_OPTIONS, READ_OPTIONS, RUN_OPTIONS, SCORE_OPTIONS

GROUPS = {"fit": FIT_OPTIONS | RUN_OPTIONS, "score": SCORE_OPTIONS, "read": READ_OPTIONS | FORMAT_OPTIONS}


class OptionsDirective(SphinxDirective):
    """Insert the table of the group that the argument names."""

    required_arguments = 1

    def run(self) -> list[Node]:
        self.env.note_reread()  # the content depends on the code, not on the source file
        lines = ["| option | meaning | default |", "|---|---|---|"]
        for name, option in GROUPS[self.arguments[0]].items():
            example = f" Example: `{option.example}`." if option.example else ""
            lines.append(f"| `{name}` | {option.description}{example} | {option.describe_default()} |")
        return self.parse_text_to_nodes("\n".join(lines))


def setup(sphinx: Sphinx) -> dict[str, bool]:
    sphinx.add_directive("options", OptionsDirective)
    return {"parallel_read_safe": True}
