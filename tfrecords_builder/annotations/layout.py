"""Annotation file options. Has no heavy imports, because flags are generated from it."""

import dataclasses
from typing import ClassVar

from mql_tf.config.fields import define_field, validate_fields
from tfrecords_builder.annotations.answer_encodings import ANSWER_PARSERS

# Module names in `formats`. The first whose `matches_format` is true reads the file.
FORMATS = ("tgif", "nextqa", "activitynet", "cpt", "table")
_LIST_FIELDS = ("answer_column", "choices_column")


@dataclasses.dataclass(frozen=True)
class TableLayout:
    format: str = define_field(
        "auto",
        "Annotation format; auto detects it from the content. MSVD-QA and MSRVTT-QA use table.",
        choices=("auto", *FORMATS),
    )
    encoding: str = define_field(
        "auto", "Text encoding, such as cp1250; auto detects UTF-8, UTF-16 and Windows-1252."
    )
    video_column: str = define_field("", "The column of video ids or file names.")
    question_column: str = define_field("", "The column of questions.")
    answer_column: str = define_field("", "Comma-separated answer columns.")
    id_column: str = define_field("", "The column of question ids.")
    type_column: str = define_field("", "The column of question types.")
    start_column: str = define_field("", "The column of clip start times.")
    end_column: str = define_field("", "The column of clip end times.")
    tree_column: str = define_field("", "The column of parse trees in bracket notation.")
    choices_column: str = define_field("", "Comma-separated choice columns.")
    answer_is: str = define_field(
        "auto",
        "Multiple-choice answer encoding: the choice's text, letter, or 0- or 1-based index.",
        choices=("auto", *ANSWER_PARSERS),
    )
    open_ended: bool = define_field(False, "Convert multiple-choice questions to open-ended ones.")
    whole_videos: bool = define_field(False, "Ignore the columns of start and end times.")
    reads_answers: ClassVar[bool] = True

    def __post_init__(self) -> None:
        validate_fields(self)

    def get_column_names(self) -> dict[str, list[str]]:
        """Returns the explicitly configured column names, keyed by role."""
        return {
            name.removesuffix("_column"): value.split(",") if name in _LIST_FIELDS else [value]
            for name, value in dataclasses.asdict(self).items()
            if value and name.endswith("_column")
        }


class QuestionLayout(TableLayout):
    """The layout of a table to predict answers for. Any answers in it are ignored."""

    reads_answers = False
