"""Answers questions about a video.

Usage: mql ask [--model DIR | --server URL] --video F [QUESTION ...]

With neither --model nor --server, the pretrained BLIP-VQA answers, with no training.
A multi-question model answers the questions jointly. With no question, it prompts for one at a
time and answers each independently.
"""

import io
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from mql_tf.config import limits
from mql_tf.errors import MqlError
from mql_tf.video.clip import Clip, TimeSpan, format_time
from trainers.cli.command import Command
from trainers.cli.flag_set import FlagSet
from trainers.cli.model_flags import define_model_flags


def define_flags(flags: FlagSet) -> None:
    define_model_flags(flags)
    flags.add_flag("video", "A video, image, frame directory or feature file.", required=True)
    flags.add_flag("start", "Start time in the video, in seconds or minutes:seconds.")
    flags.add_flag("end", "End time in the video.")
    flags.add_flag(
        "choices",
        "Candidate answers, separated by | (or by commas if there is no |). Pass it once for all "
        "questions, or once per question.",
        list,
    )
    flags.add_flag("trees", "File with a bracketed parse tree per question, one per line.")
    flags.add_flag("top", "Number of answers to show, up to the export's --top, or 100.", int, 5)
    flags.add_boolean("locate", "Find the moments that each question is about, and answer in each.")
    description = "With --locate, a moment's duration in seconds."
    flags.add_flag("window", description, float, limits.DEFAULT_WINDOW_SECONDS)
    description = "With --locate, the number of moments per question."
    flags.add_flag("moments", description, int, limits.DEFAULT_MOMENT_COUNT)
    flags.add_output_file("json", "Output JSON file for the answers.")
    flags.add_output_file("explain", "Output HTML file that visualizes the attention weights.")
    flags.add_output_file("request", "Output file for the equivalent TF Serving REST request body.")


def run_command(
    questions: list[str],
    video: str,
    top: int,
    start: str = "",
    end: str = "",
    choices: Sequence[str] = (),
    trees: str = "",
    locate: bool = False,
    window: float = limits.DEFAULT_WINDOW_SECONDS,
    moments: int = limits.DEFAULT_MOMENT_COUNT,
    json: str = "",
    explain: str = "",
    request: str = "",
    **model_options: Any,
) -> None:
    from mql_tf.io import files
    from mql_tf.io.user_text import read_user_text
    from mql_tf.serving.arguments import split_choices
    from mql_tf.serving.model_source import ModelSource
    from trainers.cli.ask_session import AskOptions, AskSession

    source = ModelSource(**model_options)
    if not questions and (trees or request or len(choices) > 1):
        flag_names = "--trees, --request and several --choices"
        raise MqlError(f"{flag_names} need questions on the command line.")
    if source.is_zero_shot and (trees or explain or request):
        raise MqlError("--trees, --explain and --request need --model or --server.")
    if locate and request:
        raise MqlError("--request writes one request, so it cannot be combined with --locate.")
    user_trees = [*filter(str.strip, read_user_text(trees).splitlines())] if trees else []
    options = AskOptions(
        top, user_trees, split_choices(choices), bool(explain), locate, window, moments
    )
    session = AskSession(source, Clip(video, TimeSpan.parse(start, end)), options, questions)
    rows, rejected_count = [], 0
    for batch in [questions] if questions else _prompt_for_questions():
        try:
            batch_rows = session.ask(batch)
        except MqlError as error:
            if questions:
                raise
            print(error, file=sys.stderr)
            rejected_count += 1
            continue
        rows += batch_rows
        for row in batch_rows:
            _print_result(row, include_question=bool(questions) or not sys.stdin.isatty())
    if not (rows or rejected_count or sys.stdin.isatty()):
        raise MqlError('Pass at least one question, in quotation marks: "who is singing?"')
    if json:
        files.write_json(json, rows)
    if explain:
        session.write_explanation(explain)
    if request:
        session.write_request(request, questions)
    if rejected_count and not sys.stdin.isatty():
        raise MqlError(f"{rejected_count} of the questions on standard input were rejected.")


def _prompt_for_questions() -> Iterator[list[str]]:
    if isinstance(sys.stdin, io.TextIOWrapper):  # Invalid UTF-8 then fails only its own line.
        sys.stdin.reconfigure(errors="surrogateescape")
    if sys.stdin.isatty():
        import readline  # noqa: F401  (Enables line editing and history in `input`.)

        print("Type a question. Ctrl-D exits.")
    while True:
        try:
            line = input("? " if sys.stdin.isatty() else "")
        except EOFError, KeyboardInterrupt:
            return
        if line.strip():
            yield [line.strip()]


def _print_result(row: dict[str, Any], include_question: bool) -> None:
    lines = [row["question"]] if include_question else []
    for result in row.get("moments", [row]):
        if "start" in result:
            lines.append(f" {format_time(result['start'])} to {format_time(result['end'])}")
        if result["abstained"]:
            lines.append("  No answer: the model abstains. Its candidates were:")
        lines += [f"  {x['probability']:6.1%}  {x['answer']}" for x in result["answers"]]
    print(*lines, sep="\n", flush=True)


COMMAND = Command(
    "ask", __doc__, define_flags, run_command, takes_arguments=True, skips_shutdown=True
)

if __name__ == "__main__":
    COMMAND.main()
