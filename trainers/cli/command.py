"""Runs a command as an absl app with its own flags, fast `--help` and errors without tracebacks."""

import contextlib
import dataclasses
import itertools
import os
import signal
import sys
import textwrap
from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn

from absl import app, flags, logging

from mql_tf.errors import MqlError
from mql_tf.runtime.garbage_collection import pause_garbage_collection
from trainers.cli.flag_set import FlagSet, parse_flags


@dataclasses.dataclass(frozen=True)
class Command:
    name: str
    doc: str | None
    define_flags: Callable[[FlagSet], None]
    run: Callable[..., None]  # Takes the positional arguments, if any, then the flags as keywords.
    takes_arguments: bool = False
    needs_tensorflow: bool = True
    skips_shutdown: bool = False  # TensorFlow's shutdown is slow, and can block on a failed task.

    def create_flags(self) -> FlagSet:
        flag_set = FlagSet()
        self.define_flags(flag_set)
        return flag_set

    def format_help(self) -> str:
        flagfile_help = f"  {'--flagfile':<23} Read flags from a file, one per line."
        lines = [str(self.doc).rstrip(), "", flagfile_help]
        for title, descriptions in self.create_flags().describe_flags().items():
            lines += ["", f"{title}:"] if title else []
            for name, text in descriptions:
                label = f"  {name:<23} "
                lines += textwrap.wrap(text, 100, initial_indent=label, subsequent_indent=" " * 26)
        return "\n".join(lines)

    def parse_arguments(
        self, arguments: Sequence[str], optional: Collection[str] = ()
    ) -> tuple[list[str], dict[str, Any]]:
        """Returns the positional arguments and flag values. Flags in `optional` may be omitted."""
        flag_set, help_hint = self.create_flags(), f"See mql {self.name} --help."
        try:
            positional_args, values = parse_flags(self.create_flags, arguments)
        except flags.Error as error:
            self._exit_with_error(f"{error}\n{help_hint}", 2)
        missing_flags = [f"--{n}" for n in flag_set.required if n not in (*values, *optional)]
        if missing_flags:
            self._exit_with_error(f"needs {' and '.join(missing_flags)}. {help_hint}", 2)
        for name, value in values.items():
            if "" in (value if name in flag_set.path_lists else [value]):
                self._exit_with_error(f"--{name} is empty.", 2)
        if values.get("out") == "-":
            self._exit_with_error("--out cannot be standard output (-).", 2)
        output_flags = [name for name in flag_set.output_files if name in values]
        for first_flag, second_flag in itertools.combinations(output_flags, 2):
            if os.path.abspath(values[first_flag]) == os.path.abspath(values[second_flag]):
                message = f"--{first_flag} and --{second_flag} both write to {values[first_flag]}."
                self._exit_with_error(message, 2)
        if positional_args and not self.takes_arguments:
            self._exit_with_error(f"unexpected argument {positional_args[0]!r}. {help_hint}", 2)
        return positional_args, values

    def main(self, arguments: Sequence[str] | None = None) -> None:
        arguments = sys.argv[1:] if arguments is None else arguments
        if {"--help", "-h", "--helpfull"} & set(arguments):
            print(self.format_help())
            return
        positional_args, flag_values = self.parse_arguments(arguments)
        try:
            app.run(
                lambda _: self._run_with_error_handling(positional_args, flag_values), [self.name]
            )
        except SystemExit as system_exit:
            if self.skips_shutdown:
                sys.stdout.flush()
                os._exit(int(system_exit.code or 0))
            raise

    def _run_with_error_handling(
        self, positional_args: list[str], flag_values: dict[str, Any]
    ) -> None:
        logging.set_verbosity(logging.ERROR)
        user_errors: tuple[type[Exception], ...] = (MqlError,)
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            # SystemExit releases locks and removes temporary files. 143 is 128 + SIGTERM.
            signal.signal(signal.SIGTERM, lambda *_: self._exit_with_error("terminated.", 143))
        # If an output file is stdout ("-"), redirect all other output to stderr.
        uses_stdout = "-" in map(flag_values.get, self.create_flags().output_files)
        try:
            if self.needs_tensorflow:
                errors = _import_tensorflow_quietly().errors
                # Raised for a path with an unsupported scheme or without access permission.
                user_errors += (errors.UnimplementedError, errors.PermissionDeniedError)
            with contextlib.redirect_stdout(sys.stderr if uses_stdout else sys.stdout):
                self.run(*([positional_args] if self.takes_arguments else []), **flag_values)
        except user_errors as error:
            self._exit_with_error(str(error), 1)
        except KeyboardInterrupt:
            self._exit_with_error("interrupted.", 130)

    def _exit_with_error(self, message: str, exit_code: int) -> NoReturn:
        print(f"mql {self.name}: {message}", file=sys.stderr)
        sys.exit(exit_code)


def _import_tensorflow_quietly() -> Any:
    """Imports TensorFlow with stderr suppressed: its native libraries log at any log level."""
    saved_stderr, null_descriptor = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    if os.environ["TF_CPP_MIN_LOG_LEVEL"] == "3":
        os.dup2(null_descriptor, 2)
    # Block Keras's optional Matplotlib import, which takes a second and is unused.
    is_blocked = sys.modules.setdefault("matplotlib", None) is None  # type: ignore[arg-type]
    # Lazy binding defers the lookup of each native function to its first call; few are called.
    dlopen_flags = sys.getdlopenflags()
    sys.setdlopenflags(dlopen_flags & ~os.RTLD_NOW | os.RTLD_LAZY)
    try:
        with pause_garbage_collection():
            import tensorflow as tf
    finally:
        sys.setdlopenflags(dlopen_flags)
        if is_blocked:
            del sys.modules["matplotlib"]
        os.dup2(saved_stderr, 2)
        os.close(saved_stderr)
        os.close(null_descriptor)
    if os.environ["TF_CPP_MIN_LOG_LEVEL"] == "3":
        tf.get_logger().setLevel("ERROR")
    return tf
