"""Dataset statistics, computed at build time and printed by `mql inspect`."""

import collections
import itertools
from typing import Any

from mql_tf.data.dataset import MANIFEST_NAME, SUMMARY_NAME, Dataset
from mql_tf.errors import format_list
from mql_tf.text.word_vectors import WordVectors
from tfrecords_builder.annotations.annotation import Split, flatten_splits
from tfrecords_builder.records.splits import get_video_ids
from tfrecords_builder.records.vocabulary import infer_question_type


def summarize_splits(
    splits: dict[str, Split], answers: list[str], vectors: WordVectors, skip_summary: dict[str, Any]
) -> dict[str, Any]:
    shared_videos = {
        f"{first_split} and {second_split}": sorted(intersection)
        for first_split, second_split in itertools.combinations(splits, 2)
        if (
            intersection := get_video_ids(splits[first_split]) & get_video_ids(splits[second_split])
        )
    }
    stats = {name: _compute_statistics(split, answers, vectors) for name, split in splits.items()}
    return {"splits": stats, "shared_videos": shared_videos, "skipped": skip_summary}


def _compute_statistics(split: Split, answers: list[str], vectors: WordVectors) -> dict[str, Any]:
    rows = flatten_splits(split)
    token_counts = collections.Counter(token for row in rows for token in row.tokens)
    known_count = sum(n for token, n in token_counts.items() if token in vectors.row_by_word)
    vocabulary = set(answers)
    type_counts = collections.Counter(row.type or infer_question_type(row.tokens) for row in rows)
    return {
        "videos": len(split),
        "questions": len(rows),
        "labelled": sum(bool(row.answers) for row in rows),
        "answer_coverage": sum(not vocabulary.isdisjoint(row.answers) for row in rows) / len(rows),
        "word_coverage": known_count / token_counts.total(),
        "mean_tokens": token_counts.total() / len(rows),
        "types": dict(type_counts.most_common()),
    }


def format_summary(dataset: Dataset) -> str:
    """Formats the counts, coverage, question types, provenance and skipped questions."""
    summary, metadata = dataset.summary, dataset.origin
    lines = ["split    videos  questions  answer coverage  word coverage  mean tokens  types"]
    for name, stats in summary["splits"].items():
        coverage = f"{stats['answer_coverage']:.1%}" if stats["labelled"] else "unlabelled"
        type_counts = ", ".join(f"{key} {count:,}" for key, count in stats["types"].items())
        lines.append(
            f"{name:<6}{stats['videos']:>9,}{stats['questions']:>11,}{coverage:>17}"
            f"{stats['word_coverage']:>15.1%}{stats['mean_tokens']:>13.1f}  {type_counts}"
        )
    examples = ", ".join(metadata.answers[:8])
    lines += ["", f"{len(metadata.answers):,} answers, including: {examples}"]
    if metadata.shape.choices:
        lines.append(f"Multiple choice, with up to {metadata.shape.choices} choices per question.")
    lines += [f"{name}: {value}" for name, value in (metadata.features | metadata.text).items()]
    for pair, videos in summary["shared_videos"].items():
        lines += ["", f"{len(videos):,} videos are in both {pair}:", format_list(videos)]
    if (skip_summary := summary["skipped"])["questions"]:
        file_name = SUMMARY_NAME if dataset.inline_summary is None else MANIFEST_NAME
        lines += ["", f"Questions skipped: {skip_summary['questions']:,}. {file_name} lists them."]
        lines.append(format_list(skip_summary["reasons"]))
    return "\n".join(lines)
