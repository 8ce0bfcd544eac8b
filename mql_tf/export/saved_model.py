"""Exports a run as a SavedModel, in TF Serving's versioned directory layout."""

import tensorflow as tf

from mql_tf.data.dataset import Dataset
from mql_tf.data.metadata import DatasetMetadata
from mql_tf.errors import MqlError
from mql_tf.export import manifest, model_card, scoring, versions, warm_up
from mql_tf.export.serving_graph import ServingGraph
from mql_tf.io import files, locks
from mql_tf.models.base import VideoQaModel
from mql_tf.models.registry import ModelReference
from mql_tf.runs.run import Run
from mql_tf.runtime.progress import log_status
from mql_tf.text import word_vectors as word_vector_files


def export_model(
    run: files.PathLike | VideoQaModel,
    out: files.PathLike,
    *,
    top: int = 10,
    word_vectors: files.PathLike | None = None,
    model: ModelReference | None = None,
    data: files.PathLike | None = None,
    target_accuracy: float | None = None,
) -> str:
    """Exports the run's best checkpoint as the next version in `out`, and returns its directory.

    Args:
        run: A run directory, or a model from `create_model` or `load_model`.
        out: The export directory. Existing versions are not modified.
        top: The number of answers returned per question.
        word_vectors: The current path of the `mql build --word_vectors` file, if it has moved.
        model: The class, or `FILE.py:CLASS`, if the run is of a custom model.
        data: A dataset whose `val` and `test` scores go in the model card. With
            `target_accuracy`, it defaults to the run's own.
        target_accuracy: Abstain below the probability at which validation accuracy reaches this.
    """
    if top < 1:
        raise MqlError(f"--top must be at least 1, not {top}.")
    if target_accuracy is not None and not 0 < target_accuracy <= 1:
        raise MqlError(f"--target_accuracy must be a fraction, such as 0.6. Got {target_accuracy}.")
    with locks.lock_directory(out):
        version_directory = versions.get_next_version(out)
        if isinstance(run, VideoQaModel):
            source_run, instance = None, run
        else:
            source_run = Run.open(run, model)
            instance = source_run.load_model()
        results = []
        if data is not None:
            results = scoring.score_splits(instance, Dataset.open(data), source_run)
        elif target_accuracy and source_run:
            results = scoring.score_splits(instance, source_run.open_dataset(), source_run)
        abstention = _choose_thresholds(results, target_accuracy) if target_accuracy else None
        export_manifest = manifest.ExportManifest.from_model(instance, abstention)
        card = model_card.create_model_card(export_manifest, source_run, results)
        vectors = _load_word_vectors(instance.metadata.dataset, word_vectors)
        graph = ServingGraph(instance, vectors, top)
        signatures = graph.create_signatures(export_manifest)
        with versions.publish_version(version_directory) as staging_directory:
            options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
            tf.saved_model.save(graph, staging_directory, signatures, options)
            manifest_path = files.join_path(staging_directory, *manifest.MANIFEST_PATH)
            files.write_text(manifest_path, export_manifest.to_json())
            files.write_text(files.join_path(staging_directory, model_card.CARD_NAME), card)
            warm_up.write_warmup_requests(staging_directory, export_manifest)
    return version_directory


def _choose_thresholds(
    results: list[scoring.SplitResult], target_accuracy: float
) -> manifest.Abstention:
    points = [x.curve.choose_threshold(target_accuracy) for x in results if x.split == "val"]
    if not points:
        raise MqlError("--target_accuracy needs --data with validation videos that are unseen.")
    for point, condition in zip(points, ("", ", with companions"), strict=False):
        log_status(
            f"Abstaining below {point.threshold:.1%}{condition}: {point.coverage:.1%} of the "
            f"validation questions are answered, with {point.accuracy:.1%} accuracy."
        )
    return manifest.Abstention(target_accuracy, points[0].threshold, points[-1].threshold)


def _load_word_vectors(
    metadata: DatasetMetadata, override_path: files.PathLike | None
) -> word_vector_files.WordVectors:
    path = override_path or metadata.word_vectors_path
    if path and not files.gfile.exists(files.split_fragment(path)[0]):
        raise MqlError(f"Word vectors not found at {path}. Pass their path as --word_vectors.")
    vectors = word_vector_files.load_word_vectors(path)
    if vectors.identity != metadata.text["word_vectors"]:
        raise MqlError(
            f"{path} differs from the word vectors that the model was trained with "
            f"({metadata.text['word_vectors']})."
        )
    return vectors
