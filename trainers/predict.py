"""Answers every question of a table, resumably."""

import dataclasses
import json
import os
from collections.abc import Sequence

from mql_tf.config.fields import SettingValue, select_fields
from mql_tf.errors import MqlError, format_list
from mql_tf.features import cache
from mql_tf.features.store import FeatureStore
from mql_tf.io import files, locks
from mql_tf.pretrained import assets
from mql_tf.pretrained.backbone import get_backbone_class
from mql_tf.runtime import executors
from mql_tf.runtime.progress import Progress, log_status
from mql_tf.serving.arguments import validate_top
from mql_tf.serving.ask import Answerer
from mql_tf.serving.model_source import ZERO_SHOT_NOTICE, AnyAnswerer, ModelSource
from mql_tf.video import discovery
from mql_tf.video.clip import Clip
from tfrecords_builder.annotations.layout import QuestionLayout
from tfrecords_builder.annotations.video_ids import VideoIdResolver, read_id_map
from tfrecords_builder.beam import create_executor
from tfrecords_builder.build import Paths
from trainers.prediction import output, worker
from trainers.prediction.questions import QuestionTable, read_questions


@dataclasses.dataclass(frozen=True)
class PredictionSummary:
    answered_count: int
    abstained_count: int
    errors: list[str]  # One message per row without a prediction.


def predict(
    questions: files.PathLike,
    out: files.PathLike,
    model: files.PathLike | None = None,
    *,
    server: str = "",
    videos: Paths | None = None,
    features: files.PathLike | None = None,
    stills: bool = False,
    id_map: files.PathLike | None = None,
    top: int = 3,
    timeout: float = 30.0,
    beam: str | None = None,
    expose_ports: bool = False,
    **settings: SettingValue,
) -> PredictionSummary:
    """Writes the table `questions` to `out`, with each row's answers or error.

    Args:
        questions: Any table that `build_dataset` reads. Its answers, if any, are ignored.
        out: A `.csv`, `.tsv`, `.json` or `.jsonl` file.
        model: An export. With neither `model` nor `server`, the pretrained BLIP-VQA answers.
        server: TF Serving's address, as for `Answerer`.
        videos: One or more directories of video files.
        features: A feature directory or an HDF5 file. With `videos`, a cache that is kept.
        stills: Treat each image as a separate video, even in a directory of numbered images.
        id_map: A file that maps video ids to file names.
        top: The number of ranked answers per row.
        timeout: The server request timeout in seconds.
        beam: Apache Beam pipeline options. If None, it runs in this process.
        expose_ports: Run a local Beam runner where other hosts can reach its ports.
        **settings: Fields of `TableLayout`.
    """
    directories, layout_settings = (
        files.to_path_list(videos),
        select_fields(QuestionLayout, settings),
    )
    if unknown_names := settings.keys() - layout_settings.keys():
        raise MqlError(f"Unknown settings for predict: {', '.join(sorted(unknown_names))}.")
    layout, source = QuestionLayout(**layout_settings), ModelSource(model, server, timeout)
    validate_top(top)
    _validate_paths(questions, out, directories, features, source)
    store = FeatureStore(features) if features is not None and not directories else None
    paths = store.paths if store else discovery.find_videos(directories, stills)
    names_by_id = None if id_map is None else read_id_map(id_map, layout.encoding)
    table = read_questions(questions, layout, VideoIdResolver(paths, names_by_id, directories))
    _validate_some_row_is_usable(len(table.rows_by_clip), table.errors)

    parent_directory, name = os.path.split(files.to_absolute_path(out))
    work_directory = files.join_path(parent_directory, f".{name}.parts")
    input_paths = [path for path in (*directories, features, model, server) if path]
    executor = create_executor(beam, work_directory, input_paths, expose_ports)
    clips = {
        id: Clip(paths[r[0].video], r[0].span)
        for id, r in table.rows_by_clip.items()
        if directories
    }
    with locks.lock_directory(work_directory):
        source = source.pin_newest_version()
        try:
            answerer = worker.load_answerer(source)
            if isinstance(answerer, Answerer):
                store = _prepare_features(answerer, store, clips, features, table, executor)
            task = worker.PartPredictor(source, store, top, work_directory)
            results = _run_task(task, table, {} if store else clips, executor, answerer)
        finally:
            worker.load_answerer.cache_clear()
        summary = _write_output(out, table, results, top)
    files.remove_path(work_directory)
    return summary


def _validate_paths(
    questions: files.PathLike,
    out: files.PathLike,
    directories: Sequence[files.PathLike],
    features: files.PathLike | None,
    source: ModelSource,
) -> None:
    output.get_output_format(out)
    if os.path.realpath(out) == os.path.realpath(files.split_fragment(questions)[0]):
        raise MqlError(f"--out would replace the table {questions}. Choose another path.")
    if files.gfile.isdir(out):
        raise MqlError(f"--out {out} is a directory; a file is required.")
    if not directories and features is None:
        raise MqlError("Pass --videos or --features.")
    if source.is_zero_shot:
        if features is not None:
            raise MqlError("--features needs --model or --server.")
        log_status(ZERO_SHOT_NOTICE)


def _validate_some_row_is_usable(usable_count: int, errors: dict[str, str]) -> None:
    if not usable_count:
        reasons = [f"{location}: {reason}" for location, reason in errors.items()]
        raise MqlError(f"No row can be answered:\n{format_list(reasons)}")


def _prepare_features(
    answerer: Answerer,
    store: FeatureStore | None,
    clips: dict[str, Clip],
    features: files.PathLike | None,
    table: QuestionTable,
    executor: executors.Executor,
) -> FeatureStore | None:
    """Fills the cache `features`, if there is one, and moves unreadable clips to `table.errors`."""
    if clips:
        config = answerer.video_loader.feature_config  # Raises for an external backbone.
        if features is None:
            return None
        result = cache.extract_features(
            clips, features, config, skip_unreadable=True, executor=executor
        )
        for clip_id, error in result.errors.items():
            table.errors.update(
                {r.location: error.rstrip(".") for r in table.rows_by_clip.pop(clip_id)}
            )
        _validate_some_row_is_usable(len(table.rows_by_clip), table.errors)
        store = FeatureStore(features)
    assert store is not None
    answerer.video_loader.validate_store(store)
    return store


def _run_task(
    task: worker.PartPredictor,
    table: QuestionTable,
    clips: dict[str, Clip],
    executor: executors.Executor,
    answerer: AnyAnswerer,
) -> dict[str, str]:
    """Returns each row's result by its location, as JSON, which takes a fifth of the memory."""
    parts = worker.split_into_parts(
        [worker.ClipQuestions(id, clips.get(id), rows) for id, rows in table.rows_by_clip.items()]
    )
    fetchers: list[executors.AssetFetcher] = [assets.fetch_blip]
    if isinstance(answerer, Answerer):
        fetchers = [assets.fetch_spacy_model] if answerer.manifest.reads_trees else []
        if not answerer.video_loader.is_external:
            fetchers.append(get_backbone_class(answerer.origin.features["backbone"]).fetch_weights)
    with Progress("predicting", len(parts), "batches") as progress:
        paths = executor(task.predict_parts, parts, 1, progress, fetchers)
    results: dict[str, str] = {}
    for part, path in zip(parts, paths, strict=True):
        locations = (row.location for clip in part for row in clip.rows)
        results |= dict(zip(locations, map(json.dumps, files.read_json(path)), strict=True))
    return results


def _write_output(
    out: files.PathLike, table: QuestionTable, results: dict[str, str], top: int
) -> PredictionSummary:
    errors, abstained_flags = {}, []

    def get_result(location: str) -> worker.Result:
        error = table.errors.get(location)
        result: worker.Result = {"error": error} if error else json.loads(results[location])
        if "error" in result:
            errors[location] = result["error"]
        else:
            abstained_flags.append(result["abstained"])
        return result

    if not any(text.startswith('{"answers"') for text in results.values()):
        failures = {location: json.loads(text)["error"] for location, text in results.items()}
        _validate_some_row_is_usable(0, table.errors | failures)
    output.write_table(out, table.table, get_result, top)
    messages = [f"{location}: {reason}" for location, reason in errors.items()]
    return PredictionSummary(abstained_flags.count(False), abstained_flags.count(True), messages)
