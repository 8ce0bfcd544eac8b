"""Measures how often `ask --locate` finds a question's clip in a video of 8 joined clips.

python benchmarks/locate.py --table test.csv --videos videos/

A question is used if it has a noun that no question or answer of the other 7 clips has. It is found
if the middle of its best moment is in its clip.
"""

import argparse
import collections
import csv
import itertools
import pathlib
import random
import tempfile
import time

import av
import numpy as np

from mql_tf.metrics.bootstrap import Bootstrap
from mql_tf.serving.moments import MomentFinder
from mql_tf.text.parsing import parser
from mql_tf.text.tokenizer import tokenize_texts
from mql_tf.video.clip import Clip

CLIPS_PER_VIDEO, FRAME_RATE, QUESTIONS_PER_CLIP = 8, 5, 5


def join_clips(paths, output_path):
    """Returns the time at which each clip starts, and the end time."""
    frame_counts = [0]
    with av.open(str(output_path), "w") as output:
        stream = output.add_stream("libx264", FRAME_RATE, width=320, height=240)
        for path in paths:
            frame_counts.append(0)
            with av.open(str(path)) as video:
                for frame in video.decode(video=0):
                    if frame.time * FRAME_RATE >= frame_counts[-1]:
                        image = frame.to_ndarray(format="rgb24", width=320, height=240)
                        output.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
                        frame_counts[-1] += 1
        output.mux(stream.encode())
    return np.cumsum(frame_counts) / FRAME_RATE


def list_nouns(tree):
    if tree.children:
        return [noun for child in tree.children for noun in list_nouns(child)]
    return [tree.word] if tree.label.startswith("NN") else []


def select_questions(rows, other_rows):
    other_texts = [f"{row['question']} {row['answer']}" for row in other_rows]
    other_words = set(itertools.chain(*tokenize_texts(other_texts)))
    questions = sorted({row["question"] for row in rows})
    parses = parser.parse_questions(tokenize_texts(questions))
    pairs = zip(questions, parses, strict=True)
    candidates = [text for text, parse in pairs if set(list_nouns(parse.tree)) - other_words]
    return random.Random(0).sample(candidates, min(len(candidates), QUESTIONS_PER_CLIP))


def main():
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--table", type=pathlib.Path, required=True)
    arguments.add_argument("--videos", type=pathlib.Path, required=True)
    args = arguments.parse_args()
    rows_by_clip = collections.defaultdict(list)
    for row in csv.DictReader(args.table.read_text().splitlines()):
        rows_by_clip[row["video"]].append(row)
    clip_ids = random.Random(0).sample(sorted(rows_by_clip), len(rows_by_clip))
    finder, results, index_seconds, video_seconds = MomentFinder(), [], 0, 0
    for group in itertools.batched(clip_ids, CLIPS_PER_VIDEO, strict=True):
        with tempfile.NamedTemporaryFile(suffix=".mp4") as file:
            times = join_clips([args.videos / f"video{id}.mp4" for id in group], file.name)
            start_time = time.perf_counter()
            index = finder.index_video(Clip(file.name))
        index_seconds += time.perf_counter() - start_time
        video_seconds += times[-1]
        for clip_id, (start, end) in zip(group, itertools.pairwise(times), strict=True):
            other_rows = [row for id in group if id != clip_id for row in rows_by_clip[id]]
            questions = select_questions(rows_by_clip[clip_id], other_rows)
            for moments in finder.find_moments(index, questions) if questions else ():
                is_hit = [start <= (x.span.start + x.span.end) / 2 < end for x in moments]
                results.append((clip_id, is_hit[0], any(is_hit), (end - start) / times[-1]))
    ids, *columns = zip(*results, strict=True)
    print(f"{len(ids)} questions on {len(clip_ids) // CLIPS_PER_VIDEO} videos")
    for label, column in zip(("best moment", "top 3", "chance"), columns, strict=True):
        print("{}: {:.1%} ({:.1%} to {:.1%})".format(label, *Bootstrap(ids).estimate_mean(column)))
    print(f"indexing: {60 * index_seconds / video_seconds:.1f} s per minute of video")


if __name__ == "__main__":
    main()
