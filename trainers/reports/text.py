"""Formats scores as plain text."""

from typing import Any

from mql_tf.io.table_formats import Cell, Table
from mql_tf.metrics.scores import METRICS


def format_conditions(scores: dict[str, Any]) -> str:
    """Describes the evaluation conditions, which accompany every reported score."""
    companion_text = "one question at a time, no companions seen"
    if scores["companions_seen"]:
        companion_text = f"up to {scores['set_size'] - 1} companion questions seen"
    prefix = "multiple choice, " if scores["multiple_choice"] else ""
    return prefix + companion_text + (", no video input" if scores["blind"] else "")


def get_score_groups(scores: dict[str, Any]) -> dict[str, tuple[str, str]]:
    """Returns the key in `scores` and the group's name, by the label of each reported group."""
    labels = {"by_video_overlap": "{}"} if len(scores["by_video_overlap"]) > 1 else {}
    labels |= {"by_type": "type {}", "by_question_word": "{} questions", "by_length": "{} words"}
    if scores["set_size"] > 1:
        labels["by_companions"] = "{}"
    return {
        label.format(name): (key, name) for key, label in labels.items() for name in scores[key]
    }


def create_score_table(scores: dict[str, Any]) -> Table:
    """Returns a table of the overall scores, then those of each question group."""
    groups = {label: scores[key][name] for label, (key, name) in get_score_groups(scores).items()}
    rows = [
        [label, group["questions"], *(100 * group[metric] for metric in METRICS)]
        for label, group in ({"all": scores} | groups).items()
    ]
    return Table("Scores, %", ["", "Questions", *METRICS.values()], rows)


def create_coverage_table(scores: dict[str, Any]) -> Table:
    """Returns the accuracy of the answers whose probability is at least each threshold."""
    names = "coverage", "accuracy", "threshold"
    rows: list[list[Cell]] = [[100 * row[name] for name in names] for row in scores["by_coverage"]]
    return Table("Accuracy against coverage, %", [name.capitalize() for name in names], rows)


def format_warnings(scores: dict[str, Any]) -> str:
    """Returns the warnings that apply to `scores`, one per line."""
    warnings, overlap = [], scores["seen_videos"]
    if overlap["videos"] and scores["split"] != "train":
        inclusion_phrase = "excluded from" if overlap["excluded"] else "included in"
        warnings.append(
            f"The model trained on {overlap['videos']:,} of this split's videos. Their "
            f"{overlap['questions']:,} questions are {inclusion_phrase} the scores."
        )
    if not overlap["is_complete"]:
        warnings.append(
            "The run, or one that it fine-tunes, is from a release that did not record its "
            "training videos, so some of this split's videos may be among them."
        )
    if scores["companions_seen"] and not scores["blind"]:
        warnings.append(
            "Companions often contain the answer. Compare with a run trained with --blind; to "
            "compare with single-question models, use --single_question."
        )
    return "\n".join(warnings)


def format_scores(scores: dict[str, Any]) -> str:
    title = f"{scores['model']} on {scores['split']} ({format_conditions(scores)})"
    if not scores["questions"]:
        overlap = scores["seen_videos"]
        has_excluded_videos = overlap["excluded"] and overlap["videos"]
        missing_data = "unseen videos with answers" if has_excluded_videos else "answers"
        return f"{title}: no {missing_data} to score against.\n{format_warnings(scores)}".rstrip()
    lines = [f"{title}, in percent", create_score_table(scores).to_text(), ""]
    lines += ["Abstaining below a probability threshold", create_coverage_table(scores).to_text()]
    return "\n".join([*lines, format_warnings(scores)]).rstrip()
