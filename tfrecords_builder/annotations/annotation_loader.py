"""Groups annotations by split and clip, and records every rejected question."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mql_tf.config import limits
from mql_tf.errors import MqlError, format_list
from mql_tf.io import files
from tfrecords_builder.annotations.annotation import Annotation, RejectedRow, Split, flatten_splits
from tfrecords_builder.annotations.layout import TableLayout
from tfrecords_builder.annotations.reader import read_annotations
from tfrecords_builder.annotations.video_ids import VideoIdResolver


class AnnotationLoader:
    """Loads annotation files into `splits`, with each `video` resolved to its file's id."""

    def __init__(
        self,
        paths: Mapping[str, Sequence[files.PathLike]],
        layout: TableLayout,
        resolver: VideoIdResolver,
        skip_invalid: bool,
    ) -> None:
        self._skip_invalid = skip_invalid
        self._layout, self._resolver = layout, resolver
        self._rejected_rows: list[RejectedRow] = []
        self.splits = {name: self._read_split(name, path) for name, path in paths.items()}
        self._validate_splits()
        if len({bool(row.choices) for row in flatten_splits(*self.splits.values())}) > 1:
            raise MqlError(
                "Some annotation files are multiple choice and some are not. Build them "
                "separately, or pass --open_ended."
            )
        if len({bool(row.answers) for row in flatten_splits(self.splits.get("test", {}))}) > 1:
            raise MqlError("Some --test files have answers and some do not. Build them separately.")

    @property
    def clips(self) -> dict[str, Annotation]:
        """Maps each clip id to the clip's first annotation."""
        clips = {clip: rows[0] for split in self.splits.values() for clip, rows in split.items()}
        return dict(sorted(clips.items()))

    @property
    def skipped(self) -> dict[str, Any]:
        return {
            "questions": sum(row.question_count for row in self._rejected_rows),
            "reasons": [f"{row.location}: {row.reason}" for row in self._rejected_rows],
        }

    def drop_clips(self, errors: Mapping[str, str]) -> None:
        """Rejects the questions of each clip in `errors`. Raises unless skipping is enabled."""
        for clip, error in errors.items():
            rows = [row for split in self.splits.values() for row in split.pop(clip, [])]
            self._reject_rows(rows, error.rstrip("."))
        self._validate_splits()

    def _read_files(
        self, paths: Sequence[files.PathLike], require_answers: bool
    ) -> Iterator[Annotation]:
        """Yields the accepted rows. Default question ids are consecutive across `paths`."""
        first_id = 1
        for path in paths:
            accepted_rows, rejected_rows = read_annotations(
                path, self._layout, require_answers=require_answers, first_id=first_id
            )
            self._rejected_rows += rejected_rows
            first_id += len(accepted_rows) + len(rejected_rows)
            accepted_rows.reverse()
            while accepted_rows:  # Releases each row, since the caller stores a copy.
                yield accepted_rows.pop()

    def _read_split(self, name: str, paths: Sequence[files.PathLike]) -> Split:
        split: Split = {}
        rows_by_error: Split = {}
        for row in self._read_files(paths, require_answers=name != "test"):
            try:
                video = self._resolver.resolve_name(row.video, row.span)
            except LookupError as error:
                rows_by_error.setdefault(str(error), []).append(row)
            else:
                resolved_row = dataclasses.replace(row, video=video)
                split.setdefault(video + row.span.suffix, []).append(resolved_row)
        for reason, rows in rows_by_error.items():
            self._reject_rows(rows, reason)
        for clip, rows in split.items():
            if len(rows) > limits.MAX_QUESTIONS_PER_VIDEO:
                raise MqlError(
                    f"{rows[0].location}: video {clip} has {len(rows):,} questions; "
                    f"the limit is {limits.MAX_QUESTIONS_PER_VIDEO:,}."
                )
        return dict(sorted(split.items()))

    def _reject_rows(self, rows: list[Annotation], reason: str) -> None:
        suffix = f" and {len(rows) - 1} more" if len(rows) > 1 else ""
        self._rejected_rows.append(RejectedRow(rows[0].location + suffix, reason, len(rows)))

    def _validate_splits(self) -> None:
        empty_splits = [name for name, split in self.splits.items() if not split]
        if not empty_splits and (self._skip_invalid or not self._rejected_rows):
            return
        hint = "Fix these rows, or pass --on_missing skip to exclude them."
        if empty_splits:
            hint = (
                f"No usable questions remain in --{empty_splits[0]}. Pass --id_map if videos and "
                "annotations use different names, or --stills if numbered images in a directory "
                "are separate videos."
            )
        question_count, reasons = self.skipped.values()
        raise MqlError(
            f"{question_count:,} of the questions cannot be used:\n{format_list(reasons)}\n{hint}"
        )
