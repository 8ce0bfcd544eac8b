"""Detects the format of an annotation file, reads it and validates its questions."""

import dataclasses
import importlib
from collections.abc import Callable, Sequence
from typing import Any

from mql_tf.errors import MqlError
from mql_tf.io import files
from mql_tf.text.parsing.user_trees import align_trees
from mql_tf.text.questions import try_tokenize_questions
from tfrecords_builder.annotations.annotation import Annotation, RejectedRow
from tfrecords_builder.annotations.columns import get_header_names
from tfrecords_builder.annotations.layout import FORMATS, TableLayout
from tfrecords_builder.annotations.tables import Table, read_table

_BATCH_SIZE = 16_384
_REPEATED_FIELDS = ("video", "answers", "type", "span")


def read_annotations(
    path: files.PathLike,
    layout: TableLayout = TableLayout(),
    *,
    require_answers: bool = True,
    first_id: int = 1,
) -> tuple[list[Annotation], list[RejectedRow]]:
    """Returns the valid annotations and the rejected rows.

    If `require_answers` is false, a file without any answers is read as unlabelled. Questions
    without an id are numbered from `first_id`.
    """
    return parse_table(open_table(path, layout), layout, require_answers, first_id)


def open_table(path: files.PathLike, layout: TableLayout) -> Table:
    header_names = ([], []) if layout.format == "cpt" else get_header_names(layout)
    table = read_table(path, *header_names, layout.encoding)
    if not table.rows:
        raise MqlError(f"{path} contains no questions.")
    return table


def parse_table(
    table: Table, layout: TableLayout, require_answers: bool, first_id: int = 1
) -> tuple[list[Annotation], list[RejectedRow]]:
    readers = {name: importlib.import_module(f"{__package__}.formats.{name}") for name in FORMATS}
    matching_readers = (reader for reader in readers.values() if reader.matches_format(table))
    reader = readers.get(layout.format) or next(matching_readers)
    intern_value = _create_interner()
    annotations, rejected_rows = [], []
    for index, row in enumerate(reader.read_annotations(table, layout), start=first_id):
        if isinstance(row, RejectedRow):
            rejected_rows.append(row)
            continue
        fields = {name: intern_value(getattr(row, name)) for name in _REPEATED_FIELDS}
        annotations.append(dataclasses.replace(row, id=row.id or str(index), **fields))
    _qualify_repeated_ids(annotations)
    is_labelled = any(row.answers for row in annotations)
    if annotations and not is_labelled and require_answers:
        hint = getattr(reader, "MISSING_ANSWERS_HINT", "Specify the column with --answer_column.")
        raise MqlError(f"{table.path} has no answers, so it is valid only for --test. {hint}")
    accepted_rows = []
    while annotations:  # Releases each batch, so that no row is stored twice.
        for row in _tokenize_rows(annotations[:_BATCH_SIZE], is_labelled, intern_value):
            if isinstance(row, RejectedRow):
                rejected_rows.append(row)
            else:
                accepted_rows.append(row)
        del annotations[:_BATCH_SIZE]
    return accepted_rows, rejected_rows


def _qualify_repeated_ids(rows: list[Annotation]) -> None:
    """Prefixes each id with its video if ids restart for each video, as NExT-GQA's do."""
    if len({row.id for row in rows}) < len(rows) == len({(row.video, row.id) for row in rows}):
        for index, row in enumerate(rows):
            rows[index] = dataclasses.replace(row, id=f"{row.video}_{row.id}")


def _create_interner() -> Callable[[Any], Any]:
    """Returns a function that maps equal values to one shared object."""
    values: dict[Any, Any] = {}
    return lambda value: values.setdefault(value, value)


def _tokenize_rows(
    rows: Sequence[Annotation], is_labelled: bool, intern_value: Callable[[str], str]
) -> list[Annotation | RejectedRow]:
    """Adds tokens and the aligned user-supplied tree to each row, or rejects the row."""
    results: list[Annotation | RejectedRow] = []
    token_lists = try_tokenize_questions([row.question for row in rows])
    for row, tokens in zip(rows, token_lists, strict=True):
        if isinstance(tokens, str):
            results.append(RejectedRow(row.location, tokens))
        elif is_labelled and not row.answers:
            results.append(RejectedRow(row.location, "the answer is empty"))
        else:
            results.append(dataclasses.replace(row, tokens=tuple(map(intern_value, tokens))))
    tree_rows = {
        i: r for i, r in enumerate(results) if isinstance(r, Annotation) and r.bracketed_tree
    }
    bracketed_trees = [row.bracketed_tree for row in tree_rows.values()]
    trees = align_trees(bracketed_trees, [row.tokens for row in tree_rows.values()])
    for (index, row), tree in zip(tree_rows.items(), trees, strict=True):
        if isinstance(tree, str):
            results[index] = RejectedRow(row.location, tree)
        else:
            results[index] = dataclasses.replace(row, tree=tree)
    return results
