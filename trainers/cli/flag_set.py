"""Defines and parses one command's flags."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any

from absl import flags

_DEFINE_FUNCTIONS_BY_TYPE: dict[type, Any] = {
    str: flags.DEFINE_string,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    bool: flags.DEFINE_boolean,
    list: flags.DEFINE_multi_string,
}


class FlagSet:
    """A command's flags. Unset flags with no default are omitted from the parsed values."""

    def __init__(self) -> None:
        self.values = flags.FlagValues()
        self.values.set_gnu_getopt(True)
        self.required: list[str] = []
        self.output_files: list[str] = []
        self.path_lists: list[str] = []
        self._group_by_start_index = {0: ""}

    def start_group(self, title: str) -> None:
        """Assigns subsequently added flags to the help group `title`."""
        self._group_by_start_index[len(self.values)] = title

    def add_flag(
        self,
        name: str,
        description: str,
        value_type: type = str,
        default: Any = None,
        choices: Sequence[str] = (),
        required: bool = False,
    ) -> None:
        if choices:
            flags.DEFINE_enum(name, default, list(choices), description, flag_values=self.values)
        else:
            define_flag = _DEFINE_FUNCTIONS_BY_TYPE[value_type]
            define_flag(name, default, description, flag_values=self.values)
        if required:
            self.required.append(name)

    def add_boolean(self, name: str, description: str) -> None:
        self.add_flag(name, description, bool, False)

    def add_output_file(self, name: str, description: str) -> None:
        self.add_flag(name, f"{description} Use - for standard output.")
        self.output_files.append(name)

    def add_path_list(self, name: str, description: str, required: bool = False) -> None:
        """Adds a flag that may be repeated, or followed by several paths."""
        self.add_flag(name, f"{description} Accepts multiple paths.", list, required=required)
        self.path_lists.append(name)

    def add_fields(
        self,
        config_class: type,
        show_defaults: bool = False,
        include: Collection[str] = (),
        exclude: Collection[str] = (),
    ) -> list[str]:
        """Adds one flag per `define_field` field of `config_class`, and returns the new names."""
        names = []
        for field in dataclasses.fields(config_class):
            is_included = not include or field.name in include
            if is_included and field.name not in (*self.values, *exclude):
                text, choices = field.metadata["help"], field.metadata["choices"]
                if show_defaults and field.default not in ("", False):
                    text += f" Default: {field.default}."
                self.add_flag(field.name, text, type(field.default), choices=choices)
                names.append(field.name)
        return names

    def accept_value_list(self, name: str) -> None:
        """Makes a flag parse `a,b` as a list of two values."""
        flag = self.values[name]
        parse = flag.parser.parse
        flag.parser = copy.copy(flag.parser)  # absl shares a parser between flags.

        def parse_list(text: Any) -> Any:
            is_list = isinstance(text, str) and "," in text
            return [parse(item.strip()) for item in text.split(",")] if is_list else parse(text)

        flag.parser.parse = parse_list  # type: ignore[method-assign, assignment]

    def add_custom_model_flag(self) -> None:
        self.add_flag("model", "FILE.py:CLASS, if the run is of a custom model.")

    def describe_flags(self) -> dict[str, list[tuple[str, str]]]:
        """Returns each flag's name and help text in definition order, by group title."""
        groups: dict[str, list[tuple[str, str]]] = {}
        title = ""
        for index, name in enumerate(self.values):
            title = self._group_by_start_index.get(index, title)
            flag, suffix = self.values[name], ""
            if name in self.required:
                suffix = " Required."
            elif flag.default not in (None, False):
                suffix = f" Default: {flag.default}."
            groups.setdefault(title, []).append((f"--{name}", f"{flag.help}{suffix}"))
        return groups


def parse_flags(
    create_flags: Callable[[], FlagSet], arguments: Sequence[str]
) -> tuple[list[str], dict[str, Any]]:
    """Returns the positional arguments, and the flag values that are not None.

    A flag on the command line overrides the same flag in a `--flagfile`.

    Raises:
        flags.Error: If a flag is unknown or malformed, or has two values on the command line.
    """
    command_line, flagfiles = _split_arguments(arguments, create_flags().path_lists)
    file_values, cli_values = create_flags().values, create_flags().values
    for name in cli_values:
        if not isinstance(cli_values[name], flags.MultiFlag):
            _reject_second_value(cli_values[name])
    positional_args = [*file_values(["", *flagfiles])[1:], *cli_values(["", *command_line])[1:]]
    values = file_values.flag_values_dict()
    values |= {name: cli_values[name].value for name in cli_values if cli_values[name].present}
    return positional_args, {name: value for name, value in values.items() if value is not None}


def _split_arguments(
    arguments: Sequence[str], path_lists: Collection[str]
) -> tuple[list[str], list[str]]:
    """Separates the `--flagfile` arguments, and rewrites `--train a b` as a repeated flag."""
    command_line: list[str] = []
    flagfiles: list[str] = []
    remaining_args, current_flag = iter(arguments), ""
    for argument in remaining_args:
        if argument == "--":
            command_line += [argument, *remaining_args]
        elif argument.startswith("-"):
            current_flag, has_value, _ = argument.lstrip("-").partition("=")
            target = flagfiles if current_flag == "flagfile" else command_line
            target.append(argument)
            if not has_value and current_flag in (*path_lists, "flagfile"):
                target += itertools.islice(remaining_args, 1)
        elif current_flag in path_lists:
            command_line.append(f"--{current_flag}={argument}")
        else:
            command_line.append(argument)
    return command_line, flagfiles


def _reject_second_value(flag: flags.Flag) -> None:
    parse = flag.parse

    def parse_once(argument: Any) -> None:
        was_present, previous_value = flag.present, flag.value
        parse(argument)
        if was_present and flag.value != previous_value:
            raise flags.IllegalFlagValueError(
                f"--{flag.name} takes one value, but got {previous_value!r} and {flag.value!r}."
            )

    flag.parse = parse_once  # type: ignore[method-assign]
