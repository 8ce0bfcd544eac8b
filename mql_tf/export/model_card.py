"""An export's model card: its data, scores, limits and parent run, as Markdown."""

from collections.abc import Sequence

import mql_tf
from mql_tf.config import limits
from mql_tf.export.manifest import ExportManifest
from mql_tf.export.scoring import SplitResult
from mql_tf.io.table_formats import Cell, Table, escape_markdown
from mql_tf.metrics.bootstrap import Bootstrap
from mql_tf.runs.run import Run, get_directory_name
from mql_tf.video.clip import get_video_id

CARD_NAME = "MODEL_CARD.md"
_EXAMPLE_ANSWER_COUNT = 10


def create_model_card(
    manifest: ExportManifest, run: Run | None, results: Sequence[SplitResult]
) -> str:
    """Omits directories from paths, because an export is often shared."""
    settings = run.settings if run else manifest.model_config
    sections = {
        "Run": _format_fields(_describe_run(run)),
        "Data": _format_fields(_describe_data(manifest, run)),
        "Scores": _format_scores(manifest, run, results),
        "Limits": "".join(f"- {limit}\n" for limit in _list_limits(manifest)),
        "Hyperparameters": _format_fields(settings),
    }
    title = f"# {escape_markdown(manifest.model)}\n\nA video question answering model, exported by "
    title += f"mql-tf {mql_tf.__version__} on {manifest.export_time[:10]}.\n"
    return "\n".join([title, *(f"## {name}\n\n{text}" for name, text in sections.items())])


def _format_fields(fields: dict) -> str:
    rows: list[list[Cell]] = [[name, str(value)] for name, value in fields.items()]
    return Table("", ["Name", "Value"], rows).to_markdown()


def _describe_run(run: Run | None) -> dict:
    if run is None:
        return {"parent run": "none: exported from a Keras model"}
    status = run.read_status()
    fine_tuned_run = "not recorded" if run.init_from is None else get_directory_name(run.init_from)
    return {
        "parent run": run.name,
        "fine-tuned from": fine_tuned_run or "none",
        "preset": run.preset or "not recorded",
        "checkpoint": f"step {status.best_entry['step']:,}, epoch {status.best_entry['epoch']:g}",
        "training finished": "yes" if status.finished else "no",
    }


def _describe_data(manifest: ExportManifest, run: Run | None) -> dict:
    origin, fields = manifest.origin, {}
    if run:
        fields["dataset"] = (
            f"{get_directory_name(run.data_directory or '')} (checksum {run.data_checksum})"
        )
        if (videos := run.read_training_videos()).is_complete:
            fields["training videos"] = f"{len(videos.ids):,}"
    fields["question format"] = "multiple choice" if origin.shape.choices else "open-ended"
    examples = ", ".join(origin.answers[:_EXAMPLE_ANSWER_COUNT])
    fields["answers"] = f"{len(origin.answers):,}; the most frequent are {examples}"
    return fields | origin.features | origin.text


def _format_scores(
    manifest: ExportManifest, run: Run | None, results: Sequence[SplitResult]
) -> str:
    if not results:
        accuracy = run and run.read_status().best_entry["val_accuracy"]
        text = "" if accuracy is None else f"Validation accuracy is {accuracy:.1%}. "
        return f"{text}Export with `--data` for test scores and intervals.\n"
    header = ["Split", "Companions seen", "Questions", "Accuracy", "95% low", "95% high"]
    rows: list[list[Cell]] = []
    for result in results:
        bootstrap = Bootstrap([get_video_id(p.video) for p in result.predictions])
        estimate = bootstrap.estimate_mean([100 * p.correct for p in result.predictions])
        companions = "yes" if result.uses_companions else "no"
        rows.append([result.split, companions, len(result.predictions), *estimate])
        if abstention := manifest.abstention:
            point = result.curve.apply_threshold(abstention.get_threshold(result.uses_companions))
            accuracy = 100 * point.accuracy if point.coverage else None
            rows[-1] += [100 * point.threshold, 100 * point.coverage, accuracy]
    text = "In percent. The validation split selected the checkpoint, so its scores are optimistic."
    if manifest.abstention:
        header += ["Threshold", "Coverage", "Accuracy when answering"]
        text += (
            " The model abstains below a probability threshold, which was chosen for "
            f"{100 * manifest.abstention.target_accuracy:g}% accuracy on that split."
        )
    return f"{text}\n\n{Table('', header, rows).to_markdown()}"


def _list_limits(manifest: ExportManifest) -> list[str]:
    config, origin = manifest.model_config, manifest.origin
    frame_count = config["frames"] or origin.shape.frames
    input_text = f"It takes {frame_count} frames of a video, however long it is, and no audio."
    if config["blind"]:
        input_text = "It is a question-only baseline: it ignores the video."
    statements = [
        f"Questions are in English, with at most {limits.MAX_TOKENS_PER_QUESTION} tokens.",
        f"An answer is one of the {len(origin.answers):,} in its vocabulary"
        + (", or one of the choices in the request." if config["answer_text"] else "."),
        input_text,
        "It answers plausibly even when the video does not show the answer.",
        "Its scores and probabilities hold only for videos and questions like its data's. It "
        "inherits the biases of that data and of the pretrained networks above.",
    ]
    if config.get("set_size", 1) > 1:
        statements.append("An answer depends on the other questions in its request.")
    if manifest.abstention:
        statements.append("It abstains only in the question format that it was trained on.")
    if origin.features["backbone"] == "external":
        statements.append("It takes precomputed features, not video files.")
    return statements
