"""Prints docs/flags.md: every command's flags, from their definitions."""

import importlib

from mql_tf.io.table_formats import Table, escape_markdown
from trainers.cli.main import COMMAND_NAMES


def render_reference() -> str:
    blocks = [
        "# Flags\n",
        "`make docs` generates this page. Every command also takes `--flagfile`.\n",
    ]
    for name in COMMAND_NAMES:
        command = importlib.import_module(f"trainers.cli.{name}").COMMAND
        summary, usage, *note_paragraphs = command.doc.strip().split("\n\n")
        blocks += [f"## mql {name}\n", f"```text\n{usage.removeprefix('Usage: ')}\n```\n"]
        blocks.append(escape_markdown(" ".join([summary, *note_paragraphs])) + "\n")
        for title, rows in command.create_flags().describe_flags().items():
            blocks += [f"### {title}\n"] if title else []
            blocks.append(Table(name, ["Flag", "Description"], list(map(list, rows))).to_markdown())
    return "\n".join(blocks)


if __name__ == "__main__":
    print(render_reference(), end="")
