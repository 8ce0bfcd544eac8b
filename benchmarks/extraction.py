"""Benchmarks feature extraction from video files and prints a JSON line. `speed.py` calls it.

python benchmarks/extraction.py --videos DIR --backbone siglip --steps 5 --frames 16
"""

import argparse
import json
import pathlib
import resource
import tempfile
import time

import numpy as np

from mql_tf.config.features import FeatureConfig
from mql_tf.features.cache import extract_features, get_frames_path
from mql_tf.video.discovery import find_videos


def measure_extraction_throughput(args, output_directory):
    """Returns frames per second over `args.steps` videos, from hashing to the written features.

    One other video first loads the backbone. It is a separate call of the task, so no timed video
    is decoded or batched with it.
    """
    videos, durations = dict(list(find_videos(args.videos).items())[: args.steps + 1]), []

    def run_after_warm_up(task, items, *_):
        results = list(task(items[:1]))
        start_time = time.perf_counter()
        results += task(items[1:])
        durations.append(time.perf_counter() - start_time)
        return results

    settings = FeatureConfig(args.frames, args.regions, args.region_method, args.backbone)
    extract_features(
        videos, output_directory, settings, precision=args.precision, executor=run_after_warm_up
    )
    # A repeated frame is computed only once, so it is counted only once.
    frame_count = sum(
        len(np.unique(np.load(get_frames_path(output_directory, video)), axis=0))
        for video in list(videos)[1:]
    )
    return frame_count / durations[-1]  # The last task is extraction.


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--videos", type=pathlib.Path, required=True)
    parser.add_argument("--steps", type=int, default=5, help="number of videos to time")
    parser.add_argument("--frames", type=int, default=16)
    parser.add_argument("--regions", type=int, default=0)
    parser.add_argument("--region_method", default="pool")
    parser.add_argument("--backbone", default="vgg16")
    parser.add_argument("--precision", default="auto")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as output_directory:
        per_second = measure_extraction_throughput(args, output_directory)
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    print(json.dumps({"per_second": per_second, "peak_mb": peak_mb}))


if __name__ == "__main__":
    main()
