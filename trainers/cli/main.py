"""Dispatches `mql COMMAND` to the command's module."""

import difflib
import importlib
import sys

import mql_tf

COMMAND_NAMES = (
    "demo",
    "fetch",
    "features",
    "build",
    "inspect",
    "parse",
    "train",
    "evaluate",
    "runs",
    "compare",
    "export",
    "ask",
    "predict",
    "serve",
    "cluster",
    "plan",
)


def format_usage() -> str:
    lines = ["Usage: mql COMMAND [flags]        mql COMMAND --help lists a command's flags.", ""]
    for command_name in COMMAND_NAMES:
        module = importlib.import_module(f"trainers.cli.{command_name}")
        summary = str(module.__doc__).splitlines()[0]
        lines.append(f"  {command_name:<10}{summary}")
    return "\n".join(lines)


def main() -> None:
    command_name, *arguments = sys.argv[1:] or ["--help"]
    if command_name in COMMAND_NAMES:
        importlib.import_module(f"trainers.cli.{command_name}").COMMAND.main(arguments)
    elif command_name in ("--help", "-h", "help"):
        print(format_usage())
    elif command_name == "--version":
        print(f"mql-tf {mql_tf.__version__}")
    else:
        matches = difflib.get_close_matches(command_name, COMMAND_NAMES, 1)
        hint = f" Did you mean {matches[0]}?" if matches else ""
        print(f"mql: unknown command {command_name!r}.{hint}\n\n{format_usage()}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
