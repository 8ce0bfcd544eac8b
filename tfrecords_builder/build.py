"""Builds a dataset from annotations and either videos or precomputed features."""

import datetime
import itertools
from collections.abc import Sequence
from typing import Any

from mql_tf.config.features import FeatureConfig
from mql_tf.config.fields import SettingValue, select_fields
from mql_tf.data import dataset, schema
from mql_tf.data.dataset import Dataset
from mql_tf.data.metadata import DatasetMetadata
from mql_tf.data.shard import Shard
from mql_tf.data.split_rule import SplitRule
from mql_tf.errors import MqlError
from mql_tf.features import question_states
from mql_tf.features.store import FeatureStore
from mql_tf.io import files, manifests, staging
from mql_tf.pretrained import assets
from mql_tf.pretrained.backbone import get_backbone_class
from mql_tf.runtime import executors
from mql_tf.runtime.progress import Progress
from mql_tf.text import answers as answer_text
from mql_tf.text import tokenizer
from mql_tf.text import word_vectors as word_vector_files
from mql_tf.text.parsing import parser
from mql_tf.video import discovery
from tfrecords_builder.annotations.annotation import flatten_splits
from tfrecords_builder.annotations.annotation_loader import AnnotationLoader
from tfrecords_builder.annotations.concreteness import read_ratings
from tfrecords_builder.annotations.layout import TableLayout
from tfrecords_builder.annotations.video_ids import VideoIdResolver, read_id_map
from tfrecords_builder.beam import create_executor
from tfrecords_builder.records import feature_source, output_directory, shards, splits
from tfrecords_builder.records.summary import summarize_splits
from tfrecords_builder.records.tfds_metadata import write_metadata
from tfrecords_builder.records.vocabulary import select_frequent_answers

_CACHE_DIRECTORY = "features"

type Paths = files.PathLike | Sequence[files.PathLike]


def build_dataset(
    out: files.PathLike,
    train: Paths,
    val: Paths | None = None,
    test: Paths | None = None,
    *,
    videos: Paths | None = None,
    features: files.PathLike | None = None,
    stills: bool = False,
    id_map: files.PathLike | None = None,
    answers: int = 1000,
    word_vectors: files.PathLike | None = None,
    concreteness: files.PathLike | None = None,
    on_missing: str = "error",
    precision: str = "auto",
    overwrite: bool = False,
    beam: str | None = None,
    expose_ports: bool = False,
    **settings: SettingValue,
) -> Dataset:
    """Writes sharded TFRecords, one record per video, and returns the dataset.

    `train`, `val`, `test` and `videos` each accept one path or a sequence of paths.

    Args:
        out: The output directory.
        train: Training annotations.
        val: Validation annotations. If None, videos are held out of `train`.
        test: Test annotations. If both `val` and `test` are None, also held out of `train`.
        videos: A directory of video files. Features are cached in `features` or `out/features`.
        features: A directory of `<id>.npy` files, or an HDF5 file.
        stills: Treat each image as a separate video, even in a directory of numbered images.
        id_map: A file that maps video ids to file names.
        answers: Size of the answer vocabulary, which has the most frequent training answers.
        word_vectors: A file in GloVe's text format. Defaults to GloVe 840B.
        concreteness: Ratings that define the visual-word mask. Defaults to part-of-speech tags.
        on_missing: `error`, or `skip` to report and exclude invalid rows and videos.
        precision: Floating-point precision of feature extraction.
        overwrite: Replace a finished dataset, which stays usable until the new one is complete.
        beam: Apache Beam pipeline options. If None, the build runs in this process.
        expose_ports: Run a local Beam runner where other hosts can reach its ports.
        **settings: Fields of `FeatureConfig` and `TableLayout`.
    """
    video_directories = files.to_path_list(videos)
    if not video_directories and features is None:
        raise MqlError("Pass --videos or --features.")
    if answers < 1 or on_missing not in ("error", "skip"):
        raise MqlError("--answers must be at least 1, and --on_missing error or skip.")
    layout_settings = select_fields(TableLayout, settings)
    feature_settings = select_fields(FeatureConfig, settings)
    if unknown_names := settings.keys() - layout_settings.keys() - feature_settings.keys():
        raise MqlError(f"Unknown settings for build_dataset: {', '.join(sorted(unknown_names))}.")
    layout = TableLayout(**layout_settings)
    if feature_settings.get("frames") == 0:  # The default, which is a feature directory's own.
        del feature_settings["frames"]
    cache_directory = files.join_path(out, _CACHE_DIRECTORY) if features is None else features
    feature_config = feature_source.resolve_config(
        features if video_directories else None, feature_settings
    )
    executor = create_executor(beam, out, [cache_directory, *video_directories], expose_ports)
    paths = {"train": files.to_path_list(train)}
    for name, argument in (("val", val), ("test", test)):
        if path_list := files.to_path_list(argument):
            paths[name] = path_list
    with staging.lock_output(out):
        previous_rule = output_directory.validate_output(out, overwrite)
        ratings = {} if concreteness is None else read_ratings(concreteness, layout.encoding)
        store = None if video_directories else FeatureStore(cache_directory)
        paths_by_id = store.paths if store else discovery.find_videos(video_directories, stills)
        names_by_id = None if id_map is None else read_id_map(id_map, layout.encoding)
        id_resolver = VideoIdResolver(paths_by_id, names_by_id, video_directories)
        loader = AnnotationLoader(paths, layout, id_resolver, skip_invalid=on_missing == "skip")
        vectors = word_vector_files.load_word_vectors(word_vectors)

        if store is None:
            output_directory.initialize_output(out)
            store = feature_source.extract_annotated_clips(
                loader,
                paths_by_id,
                cache_directory,
                feature_config,
                precision=precision,
                overwrite=overwrite and features is None,  # --features may be shared.
                executor=executor,
            )
        provenance, checksums = feature_source.validate_features(
            store, loader, feature_settings, executor
        )
        rule = SplitRule()
        if "val" not in paths:
            held_out_splits = ["val"] if "test" in paths else ["val", "test"]
            video_ids = splits.get_video_ids(loader.splits["train"])
            rule = splits.create_split_rule(video_ids, held_out_splits, previous_rule)
        final_splits = splits.apply_split_rule(loader.splits, rule)

        answer_vocabulary = select_frequent_answers(flatten_splits(final_splits["train"]), answers)
        rows = flatten_splits(*final_splits.values())
        choice_count = max(len(row.choices) for row in rows)
        metadata = _create_metadata(provenance, vectors, ratings, answer_vocabulary, choice_count)
        answer_texts = {*answer_vocabulary, *(choice for row in rows for choice in row.choices)}
        phrases = tokenizer.tokenize_texts(list(answer_texts))
        words = set(itertools.chain(*phrases, (word for row in rows for word in row.tokens)))
        answer_embedder = answer_text.AnswerEmbedder(provenance["backbone"], precision)

        output_directory.initialize_output(out)
        staging_directory = staging.get_staging_directory(files.to_absolute_path(out))
        encoders = answer_embedder, question_states.QuestionEncoder(precision)
        writer = shards.ShardWriter(
            staging_directory, metadata, store, vectors.select_words(words), *encoders
        )
        shards_by_split = _write_shards(writer, final_splits, checksums, executor)
        vectors_path = files.join_path(staging_directory, dataset.ANSWER_VECTORS_NAME)
        files.write_array(vectors_path, writer.compute_answer_vectors(answer_vocabulary))
        write_metadata(staging_directory, metadata.shape, shards_by_split)
        summary = summarize_splits(final_splits, answer_vocabulary, vectors, loader.skipped)
        directories = list(map(files.to_absolute_path, video_directories))
        summary["videos"] = {"directories": directories, "stills": stills}
        files.write_json(files.join_path(staging_directory, dataset.SUMMARY_NAME), summary)
        manifest = dataset.DatasetManifest(
            finished=True,
            build_time=datetime.datetime.now(datetime.UTC).isoformat(),
            origin=metadata,
            split_rule=rule,
            splits=shards_by_split,
        )
        output_directory.write_manifest(staging_directory, manifest)
        staging.commit(out, output_directory.list_dataset_files)
        return Dataset.open(out)


def _create_metadata(
    feature_provenance: dict[str, Any],
    vectors: word_vector_files.WordVectors,
    ratings: dict[str, float],
    answers: list[str],
    max_choice_count: int,
) -> DatasetMetadata:
    checksum = files.hash_json(ratings)[:16]
    text_provenance = {
        "tokenizer": tokenizer.TOKENIZER,
        "word_vectors": vectors.identity,
        "parser": parser.PARSER,
        "visual_words": f"concreteness ratings {checksum}" if ratings else "part of speech",
        "related_questions": assets.SENTENCE_ENCODER,
    }
    dimensions = schema.DataDimensions(
        feature_provenance["frames"],
        feature_provenance["width"],
        feature_provenance["regions"],
        vectors.table.shape[1],
        len(answers),
        answer_text.get_text_embedding_dim(feature_provenance["backbone"]),
        max_choice_count,
        answer_text.get_state_dim(feature_provenance["backbone"]),
    )
    if dimensions.tower_width:
        text_provenance["answer_prompt"] = answer_text.PROMPT
    if dimensions.state_width:
        text_provenance["question_states"] = question_states.PROVENANCE
    return DatasetMetadata(
        dimensions, feature_provenance, text_provenance, vectors.path, answers, ratings
    )


def _write_shards(
    writer: shards.ShardWriter,
    final_splits: dict[str, splits.Split],
    checksums: dict[str, str],
    executor: executors.Executor,
) -> dict[str, list[Shard]]:
    dimensions = writer.metadata.shape
    plans = {
        name: shards.plan_shards(name, split, dimensions) for name, split in final_splits.items()
    }
    specs = [
        shards.ShardSpec(name, videos, [checksums[video] for video in videos])
        for plan in plans.values()
        for name, videos in plan.items()
    ]
    fetchers: list[executors.AssetFetcher]
    fetchers = [assets.fetch_spacy_model, assets.fetch_sentence_encoder]
    if dimensions.tower_width:
        fetchers.append(get_backbone_class(writer.metadata.features["backbone"]).fetch_weights)
    with Progress("records", len(specs), "shards") as progress:
        results = executor(writer.write_shards, specs, 1, progress, fetchers)
    written_shards = manifests.parse_json(results, list[Shard], "A shard writer's result")
    shards_by_name = {shard.name: shard for shard in written_shards}
    return {split: [shards_by_name[name] for name in plan] for split, plan in plans.items()}
