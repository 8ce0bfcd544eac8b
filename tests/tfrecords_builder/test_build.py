import re
import shutil
from unittest import mock

import numpy as np
import pytest
import tensorflow_datasets as tfds

from mql_tf.data.dataset import Dataset
from mql_tf.errors import MqlError
from mql_tf.io import files
from mql_tf.video.clip import TimeSpan
from mql_tf.video.discovery import find_videos
from tests import samples
from tfrecords_builder import build
from tfrecords_builder.annotations.video_ids import VideoIdResolver
from tfrecords_builder.build import build_dataset
from tfrecords_builder.records import shards
from tfrecords_builder.records.output_directory import list_dataset_files
from tfrecords_builder.records.summary import format_summary

pytestmark = pytest.mark.slow


def get_videos(dataset, split):
    return list(dataset.read_clip_ids(split))


def test_tfds_builder_from_directory(toy_dataset, toy_sources):
    records = list(tfds.builder_from_directory(toy_dataset.directory).as_dataset(split="val"))
    assert [record["video"].numpy().decode() for record in records] == get_videos(
        toy_dataset, "val"
    )
    stored_features = np.load(toy_sources / "features" / f"{get_videos(toy_dataset, 'val')[0]}.npy")
    np.testing.assert_array_equal(records[0]["frames"], stored_features.astype(np.float16))
    questions = records[0]["questions"]
    assert questions["tokens"][0].numpy().tolist() == [b"what", b"animal", b"is", b"running"]
    assert questions["vectors"][0].shape == (4, 300)


def test_tfds_load_after_copy_and_move(toy_dataset, tmp_path):
    directory = shutil.copytree(toy_dataset.directory, tmp_path / "copy").rename(tmp_path / "moved")
    paths = {str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file()}
    assert paths == set(list_dataset_files(directory))
    for split in toy_dataset.splits:
        records = tfds.load("mql", data_dir=directory, split=split)
        assert [record["video"].numpy().decode() for record in records] == get_videos(
            toy_dataset, split
        )
    assert len(list(tfds.load("mql", data_dir=directory, split="train[:5]"))) == 5


def test_splits_ignore_row_order(toy_dataset, toy_sources, tmp_path):
    header, *lines = (toy_sources / "questions.csv").read_text().splitlines()
    (tmp_path / "q.csv").write_text("\n".join([header, *reversed(lines)]))
    reordered_dataset = samples.build_toy_dataset(
        toy_sources, tmp_path / "data", train=tmp_path / "q.csv"
    )
    assert [len(get_videos(toy_dataset, split)) for split in toy_dataset.splits] == [42, 3, 3]
    assert all(
        get_videos(reordered_dataset, split) == get_videos(toy_dataset, split)
        for split in toy_dataset.splits
    )
    assert reordered_dataset.origin.answers == toy_dataset.origin.answers


def test_reports_missing_videos_and_invalid_features(toy_sources, tmp_path):
    shutil.copytree(toy_sources / "features", tmp_path / "features")
    np.save(tmp_path / "features/v001.npy", np.full((4, 12), np.inf))
    np.save(tmp_path / "features/v002.npy", np.ones((4, 13)))
    np.save(tmp_path / "features/v003.npy", np.ones((9, 12)))  # Any frame count is valid.
    names = ["v000", "v001", "v002", "v003", "missing", "missing", "clips/v004.mp4"]
    train = samples.write_table(tmp_path / "q.csv", [(name, "who?", "man") for name in names])
    val = samples.write_table(tmp_path / "val.csv", [("v000", "who?", "yak")])
    with pytest.raises(MqlError, match="line 6 and 1 more: there is no file for video missing"):
        samples.build_toy_dataset(tmp_path, train=train, val=val)
    assert not (tmp_path / "data").exists()
    dataset = samples.build_toy_dataset(tmp_path, train=train, val=val, on_missing="skip")
    assert (get_videos(dataset, "train"), dataset.origin.answers) == (
        ["v000", "v003", "v004"],
        ["man"],
    )
    summary_text = format_summary(dataset)
    for fragment in ("skipped: 4", "v001.npy", "has feature dimension 13", "in both train and val"):
        assert fragment in summary_text
    with pytest.raises(MqlError, match="is a finished dataset"):
        samples.build_toy_dataset(tmp_path, train=train, val=val, on_missing="skip")


def test_id_map_and_custom_tree(toy_sources, tmp_path):
    (tmp_path / "map.txt").write_text("v000 vid1\r\nv001 vid2\r\n")
    rows = [(video, "who runs fast", "man", "(S (A who runs) fast)") for video in (1, 2.0)]
    table = samples.write_table(
        tmp_path / "q.csv", rows, ["video_id", "question", "answer", "tree"]
    )
    dataset = samples.build_toy_dataset(
        toy_sources, tmp_path / "data", train=table, val=table, id_map=tmp_path / "map.txt"
    )
    expected = [(video, [{"parents": [3, 3, 4, 4, -1]}]) for video in ("v000", "v001")]
    assert list(dataset.read_questions("train", ["parents"])) == expected


def test_resolver_rejects_directory_mismatch():
    resolver = VideoIdResolver({"a": "/clips/dogs/a.mp4", "b": "/clips/b.mp4"}, None, ["/clips"])
    names = ["a", "old\\Dogs\\a.mp4", "videos/b.mp4"]
    assert [resolver.resolve_name(name, TimeSpan()) for name in names] == ["a", "a", "b"]
    with pytest.raises(LookupError, match="cats/a.mp4, only /clips/dogs/a.mp4"):
        resolver.resolve_name("cats/a.mp4", TimeSpan())


def test_resume_reuses_unchanged_shards(toy_dataset, toy_sources, tmp_path, monkeypatch):
    shutil.copytree(toy_sources / "features", tmp_path / "features")
    write_shard, shard_names = shards.ShardWriter._write_shard, []

    def interrupt_third_write(self, spec):
        shard_names.append(spec.name.split(".")[0])
        if len(shard_names) == 3:
            raise KeyboardInterrupt
        return write_shard(self, spec)

    monkeypatch.setattr(shards.ShardWriter, "_write_shard", interrupt_third_write)
    with pytest.raises(KeyboardInterrupt):
        samples.build_toy_dataset(tmp_path, train=toy_sources / "questions.csv")
    with pytest.raises(MqlError, match="is unfinished"):
        Dataset.open(tmp_path / "data")
    np.save(tmp_path / "features" / f"{get_videos(toy_dataset, 'val')[0]}.npy", np.ones((4, 12)))
    dataset = samples.build_toy_dataset(tmp_path, train=toy_sources / "questions.csv")
    assert shard_names[3:] == ["mql-val", "mql-test"]
    assert [dataset.splits[split] == toy_dataset.splits[split] for split in toy_dataset.splits] == [
        True,
        False,
        True,
    ]


@pytest.mark.slow
def test_resume_rewrites_shards_of_another_precision(toy_sources, tmp_path, monkeypatch):
    options = {"train": toy_sources / "questions.csv", "features": toy_sources / "features"}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(build, "write_metadata", mock.Mock(side_effect=KeyboardInterrupt))
        build_dataset(tmp_path, **options, precision="bfloat16")
    monkeypatch.setattr(shards.ShardWriter, "_write_shard", mock.Mock(side_effect=RuntimeError))
    with pytest.raises(RuntimeError):
        build_dataset(tmp_path, **options, precision="float32")


def test_rejects_nonempty_output_directory(toy_sources):
    with pytest.raises(MqlError, match=re.escape(str(toy_sources))):
        build_dataset(toy_sources, "questions.csv", features=toy_sources, overwrite=True)


def test_rejects_unknown_settings(tmp_path):
    with pytest.raises(MqlError, match="Unknown settings for build_dataset: frame, region"):
        build_dataset(tmp_path, "q.csv", features=tmp_path, frames=2, region=1, frame=2)


def test_merges_multiple_tables(toy_dataset, toy_sources, tmp_path):
    header, *lines = (toy_sources / "questions.csv").read_text().splitlines()
    paths = [tmp_path / "a.csv", tmp_path / "b.csv"]
    for path, table_lines in zip(paths, (lines[:3], lines[3:]), strict=True):  # v000 is in both.
        path.write_text("\n".join([header, *table_lines]))
    merged_dataset = samples.build_toy_dataset(
        toy_sources, tmp_path / "data", train=[*paths, paths[0]]
    )
    assert merged_dataset.splits == toy_dataset.splits
    unlabelled_path = samples.write_table(
        tmp_path / "c.csv", [("v000", "who?")], ["video", "question"]
    )
    with pytest.raises(MqlError, match="Some --test files have answers and some do not"):
        samples.build_toy_dataset(toy_sources, tmp_path / "mixed", test=[paths[0], unlabelled_path])


def test_merges_multiple_video_directories(tmp_path):
    for name in ("one/a.mp4", "two/b.mp4", "three/a.mp4", "empty/notes.txt"):
        files.write_bytes(tmp_path / name, b"")
    expected = {"a": f"{tmp_path}/one/a.mp4", "b": f"{tmp_path}/two/b.mp4"}
    assert find_videos([tmp_path / "one", tmp_path / "two"]) == expected
    for name, message in (
        ("three", "Two files have the same id"),
        ("empty", "empty contains no videos"),
    ):
        with pytest.raises(MqlError, match=message):
            find_videos([tmp_path / "one", tmp_path / name])


def test_rebuild_preserves_split_overrides(toy_dataset, toy_sources, tmp_path):
    video_ids = sorted(toy_dataset.get_video_ids("train"))[:3]
    table = samples.write_table(tmp_path / "q.csv", [(v, "who?", "man") for v in video_ids])
    small_dataset = samples.build_toy_dataset(toy_sources, tmp_path / "data", train=table)
    small_ids = {split: small_dataset.get_video_ids(split) for split in ("val", "test")}
    full_dataset = samples.build_toy_dataset(toy_sources, tmp_path / "data", overwrite=True)
    for split, ids in small_ids.items():
        assert len(ids) == 1
        assert full_dataset.get_video_ids(split) == toy_dataset.get_video_ids(split) | ids
    with pytest.raises(MqlError, match="was rebuilt"):
        small_dataset.get_video_ids("train")
