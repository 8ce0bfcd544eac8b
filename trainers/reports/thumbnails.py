"""Thumbnails of a split's videos, for the evaluation report."""

import contextlib
import itertools
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from mql_tf.data.dataset import Dataset
from mql_tf.errors import MqlError
from mql_tf.io import files
from mql_tf.video import discovery, previews
from mql_tf.video.clip import Clip, get_time_span, get_video_id

_MAX_CLIP_COUNT, _SIZE = 1000, 128  # About 4 MB.


def read_split_thumbnails(
    dataset: Dataset, split: str, directories: Sequence[files.PathLike] = ()
) -> dict[str, str]:
    """Returns a data URL of the middle frame, by clip id, for each video that can be read.

    `directories` defaults to those that the dataset was built from.
    """
    source = dataset.summary.get("videos", {})
    paths = discovery.find_videos(directories, source.get("stills", False)) if directories else {}
    if not directories:
        with contextlib.suppress(MqlError):  # The videos may be on another machine.
            paths = discovery.find_videos(source.get("directories"), source.get("stills", False))

    def read_thumbnail(clip_id: str) -> str:
        with contextlib.suppress(MqlError):
            clip = Clip(paths[get_video_id(clip_id)], get_time_span(clip_id))
            return previews.read_thumbnails(clip, 1, _SIZE)[0]
        return ""

    available_ids = (x for x in dataset.read_clip_ids(split) if get_video_id(x) in paths)
    clip_ids = list(itertools.islice(available_ids, _MAX_CLIP_COUNT))
    with ThreadPoolExecutor(os.process_cpu_count()) as pool:
        pairs = zip(clip_ids, pool.map(read_thumbnail, clip_ids), strict=True)
        return {clip_id: url for clip_id, url in pairs if url}
