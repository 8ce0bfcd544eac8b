"""Checks that time and memory scale at most linearly with the input size.

    python benchmarks/scale.py build --msvd DIR     MSVD-QA at 1 and 10 times its size
    python benchmarks/scale.py large_build          2 million synthetic questions
    python benchmarks/scale.py index                a worker's input at 10 million questions
    python benchmarks/scale.py video                a one-hour video

In `build`, each copy of a question gets a different last word, so that deduplication has no effect.
`large_build` has random questions, 8-dimensional word vectors and 2 × 8 features, and replaces
spaCy and MiniLM with the fakes in fake_text_build.py. Its first row is the memory baseline.
"""

import argparse
import csv
import itertools
import json
import os
import pathlib
import random
import shutil
import subprocess
import sys
import tempfile
import time
import tracemalloc

import av
import numpy as np

SUFFIX_WORDS = "here now today first again there too outside inside then"
LOAD_MODELS_SCRIPT = """
from mql_tf.pretrained import sentence_encoder
from mql_tf.text import word_vectors
from mql_tf.text.parsing import parser
vectors = word_vectors.load_word_vectors()
parser.parse_questions([("who", "runs")]), sentence_encoder.embed_questions([("who", "runs")])
"""
READ_VIDEO_SCRIPT = """
import sys, time
from mql_tf.video import clip, decoding
start_time = time.perf_counter()
decoding.read_frames(clip.Clip(sys.argv[1]), 16, 224)
print(f"16 frames in {time.perf_counter() - start_time:.1f} s")
"""


def measure_process(label, *arguments, show_output=False):
    start_time = time.perf_counter()
    output = None if show_output else subprocess.DEVNULL
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.Popen(command, stdout=output, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed with wait status {status}.")
    print(
        f"{label}: {time.perf_counter() - start_time:.1f} s, "
        f"{usage.ru_utime + usage.ru_stime:.1f} CPU s, peak {usage.ru_maxrss // 1024:,} MB",
        flush=True,
    )


def write_replicated_sources(msvd_directory, copy_count, directory):
    name_by_video_id = dict(
        line.split()[::-1] for line in (msvd_directory / "youtube_mapping.txt").open()
    )
    rows = [
        row
        for path in sorted(msvd_directory.glob("*_qa.json"))
        for row in json.loads(path.read_text())
    ]
    (directory / "features").mkdir(parents=True)
    with (directory / "questions.jsonl").open("w") as file:
        for suffix in SUFFIX_WORDS.split()[:copy_count]:
            for video in {row["video_id"] for row in rows}:
                source = (
                    msvd_directory.resolve() / "features" / f"{name_by_video_id[f'vid{video}']}.npy"
                )
                (directory / "features" / f"{suffix}{video}.npy").symlink_to(source)
            for row in rows:
                question = f"{row['question'].rstrip('?')} {suffix}?"
                overrides = {"video_id": f"{suffix}{row['video_id']}", "question": question}
                print(json.dumps(row | overrides), file=file)
    return copy_count * len(rows)


def measure_builds(msvd_directory, scratch_directory):
    measure_process("loading the models", "-c", LOAD_MODELS_SCRIPT)
    for copy_count in (1, 10):
        directory = scratch_directory / str(copy_count)
        label = f"{write_replicated_sources(msvd_directory, copy_count, directory):,} questions"
        flags = [f"--train={directory}/questions.jsonl", f"--features={directory}/features"]
        measure_process(label, "-m", "trainers.cli.build", *flags, f"--out={directory}/data")


def generate_random_rows(words):
    """Yields 1 to 19 questions per video, of 5 to 11 words, with 5,000 distinct answers."""
    rng, question_ids = random.Random(0), itertools.count()
    for video_index in itertools.count():
        for _ in range(rng.randint(1, 19)):
            yield {
                "id": next(question_ids),
                "video": f"video{video_index:08}",
                "question": " ".join(rng.choices(words, k=rng.randint(5, 11))) + "?",
                "answer": words[rng.randrange(5000)],
            }


def write_random_sources(directory, question_count, suffix):
    """Streams the rows, because a child process inherits its parent's peak memory statistic."""
    (directory / "features").mkdir(parents=True)
    np.save(directory / "frames.npy", np.ones((2, 8), "f2"))
    words = list(
        map("".join, itertools.product("bdfgklmnprst", "aeiou", "lmnrst", "aeiou", "dklmnprstx"))
    )
    (directory / "vectors.txt").write_text("".join(f"{word}{' 0.5' * 8}\n" for word in words))
    with (directory / f"questions.{suffix}").open("w", newline="") as file:
        for row in itertools.islice(generate_random_rows(words), question_count):
            if not (path := directory / "features" / f"{row['video']}.npy").is_symlink():
                path.symlink_to("../frames.npy")
            if suffix == "csv":
                csv.writer(file).writerows([row.values()] if row["id"] else [row, row.values()])
            elif suffix == "json":
                file.write(("," if row["id"] else "[") + json.dumps(row))
            else:
                print(json.dumps(row), file=file)
        if suffix == "json":
            file.write("]")


def measure_large_builds(question_count, suffix, scratch_directory):
    script = pathlib.Path(__file__).with_name("fake_text_build.py")
    for count in (1000, question_count // 10, question_count):
        directory = scratch_directory / str(count)
        write_random_sources(directory, count, suffix)
        flags = [f"--train={directory}/questions.{suffix}", f"--features={directory}/features"]
        flags += [f"--word_vectors={directory}/vectors.txt", f"--out={directory}/data"]
        measure_process(f"{count:,} questions", script, *flags)
        shutil.rmtree(directory)


def measure_worker_input(question_count, scratch_directory):
    """Prints the sizes of the traced `load_batch`, with its functions, and of `dataset.json`."""
    # Imported lazily, because a child process inherits its parent's peak memory statistic.
    from synthetic_index import write_index_only_dataset  # isort: skip
    import tensorflow as tf

    from mql_tf.data.chunks import ChunkLocator
    from mql_tf.data.dataset import MANIFEST_NAME, Dataset
    from mql_tf.data.pipeline import BatchingConfig, InputPipeline
    from mql_tf.data.records import RecordReader
    from mql_tf.data.schema import DataDimensions

    rng = np.random.default_rng(0)
    for total, (max_count, region_count) in itertools.product(
        (question_count // 100, question_count), [(53, 0), (3, 20)]
    ):
        directory = scratch_directory / "data"
        question_counts = rng.integers(1, max_count + 1, 2 * total // (max_count + 1))
        dimensions = DataDimensions(16, 4096, region_count, word_width=300, answers=1000)
        write_index_only_dataset(directory, question_counts.tolist(), dimensions)
        tracemalloc.start()
        dataset = Dataset.open(directory)
        config = BatchingConfig(64, 4, use_regions=bool(region_count), seed=0)
        pipeline = InputPipeline(dataset, "train", config)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        function = tf.function(pipeline.load_batch, [tf.TensorSpec([], tf.int64)] * 3)
        graph_bytes = function.get_concrete_function().graph.as_graph_def().ByteSize()
        manifest_bytes = (directory / MANIFEST_NAME).stat().st_size
        locator = ChunkLocator(dataset, "train", RecordReader(dataset, "train"), 4)
        locate_chunks = tf.function(locator.locate_chunks, autograph=False)
        batches = tf.unstack(
            rng.integers(locator.chunk_count, size=(51, pipeline.videos_per_batch))
        )
        locate_chunks(batches.pop())
        start_time = time.process_time()
        for indices in batches:
            locate_chunks(indices)
        lookup_seconds = (time.process_time() - start_time) / len(batches)
        print(
            f"{pipeline.question_count:,} questions, {len(question_counts):,} videos, "
            f"{region_count} regions, {len(dataset.splits['train']):,} shards: "
            f"graph {graph_bytes / 1e6:.2f} MB + {MANIFEST_NAME} {manifest_bytes / 1e6:.2f} MB; "
            f"peak {peak_bytes / 1e6:.1f} MB to open it and create the pipeline; "
            f"{1e3 * lookup_seconds:.1f} CPU ms to locate {pipeline.videos_per_batch} chunks",
            flush=True,
        )
        shutil.rmtree(directory)


def measure_videos(scratch_directory):
    for duration_seconds in (10, 3600):
        path = scratch_directory / f"{duration_seconds}.mp4"
        write_video(path, duration_seconds)
        label = f"end to end on {duration_seconds} s, {path.stat().st_size / 1e6:,.0f} MB"
        measure_process(label, "-c", READ_VIDEO_SCRIPT, path, show_output=True)


def write_video(path, duration_seconds):
    """Writes 640×360 H.264 at 25 fps and 1.5 Mbit/s, by repeating one encoded 10 s segment."""
    rng = np.random.default_rng(0)
    images = (rng.integers(0, 256, (9, 16, 3), np.uint8) for _ in range(250))
    with av.open(path, "w") as video:
        stream = video.add_stream("libx264", 25, width=640, height=360, bit_rate=1_500_000)
        frames = (av.VideoFrame.from_ndarray(image, "rgb24") for image in images)
        packets = [packet for frame in (*frames, None) for packet in stream.encode(frame)]
        for start in range(0, 25 * duration_seconds, 250):
            for packet in packets:
                copy = av.Packet(bytes(packet))
                copy.stream, copy.time_base = stream, packet.time_base
                copy.pts, copy.dts = packet.pts + start, packet.dts + start
                copy.is_keyframe = packet.is_keyframe
                video.mux(copy)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=["build", "large_build", "index", "video"])
    parser.add_argument("--msvd", type=pathlib.Path)
    parser.add_argument("--questions", type=int, help="For large_build and index.")
    parser.add_argument(
        "--suffix",
        choices=["csv", "json", "jsonl"],
        default="json",
        help="The annotation file type for large_build.",
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        scratch_directory = pathlib.Path(temporary_directory)
        match args.workload:
            case "build":
                measure_builds(args.msvd, scratch_directory)
            case "large_build":
                measure_large_builds(args.questions or 2_000_000, args.suffix, scratch_directory)
            case "index":
                measure_worker_input(args.questions or 10_000_000, scratch_directory)
            case "video":
                measure_videos(scratch_directory)


if __name__ == "__main__":
    main()
