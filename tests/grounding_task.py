"""A synthetic task in which the question selects the frame or the region that has the answer.

Each frame encodes one animal with a color. Region 0 is the full frame, and each other region
encodes one object with a location, which no frame feature encodes. The order of the animals and of
the objects, the colors and the locations are all sampled independently.
"""

import dataclasses
import json

import numpy as np

from mql_tf.features import cache, store
from mql_tf.features.extractor import VideoFeatures
from mql_tf.video import sampling
from tests import samples
from tfrecords_builder.build import build_dataset

ANIMALS, COLORS = ("dog", "cat", "horse", "bird"), ("red", "blue", "green")
OBJECTS, LOCATIONS = ("ball", "box", "chair"), ("kitchen", "street", "garden")
FEATURE_NAMES = (*ANIMALS, *COLORS, *OBJECTS, *LOCATIONS)
FRAME_COUNT, REGION_COUNT = len(ANIMALS), 1 + len(OBJECTS)
VIDEO_COUNTS = {"train": 200, "val": 16, "test": 24}


@dataclasses.dataclass(frozen=True)
class Question:
    answer: str
    frame_index: int | None = None  # Set for frame questions.
    region_indices: tuple[int, ...] = ()  # Set for region questions, one per frame.


@dataclasses.dataclass(frozen=True)
class Video:
    features: VideoFeatures
    questions: dict[str, Question]  # Keyed by question text.


def encode_feature(rng, *names):
    return np.isin(FEATURE_NAMES, names) + rng.normal(0, 0.05, len(FEATURE_NAMES))


def generate_video(rng):
    regions, questions = np.zeros((FRAME_COUNT, REGION_COUNT, len(FEATURE_NAMES)), np.float16), {}
    for frame_index, animal in enumerate(rng.permutation(ANIMALS)):
        color = str(rng.choice(COLORS))
        regions[frame_index, 0] = encode_feature(rng, animal, color)
        questions[f"What color is the {animal}?"] = Question(color, frame_index=frame_index)
    # [objects, frames]
    region_indices = 1 + np.array([rng.permutation(len(OBJECTS)) for _ in range(FRAME_COUNT)]).T
    for name, indices in zip(OBJECTS, region_indices, strict=True):
        location = str(rng.choice(LOCATIONS))
        for frame_index, region_index in enumerate(indices):
            regions[frame_index, region_index] = encode_feature(rng, name, location)
        questions[f"Where is the {name}?"] = Question(location, region_indices=tuple(indices))
    boxes = np.zeros((FRAME_COUNT, REGION_COUNT, 4), np.float32)
    return Video(VideoFeatures(regions[:, 0], regions, boxes), questions)


def generate_videos():
    """Returns the videos by id. An id starts with the name of its split."""
    rng = np.random.default_rng(0)
    return {
        f"{split}{index:03}": generate_video(rng)
        for split, video_count in VIDEO_COUNTS.items()
        for index in range(video_count)
    }


def write_features(directory, videos):
    (directory / "regions").mkdir(parents=True)
    provenance = {
        "backbone": store.EXTERNAL,
        "width": len(FEATURE_NAMES),
        "frames": FRAME_COUNT,
        "sampling": sampling.SAMPLING,
        "regions": REGION_COUNT,
    }
    manifest = {"format_version": 1, "provenance": provenance, "finished": True}
    (directory / cache.MANIFEST_NAME).write_text(json.dumps(manifest))
    for video_id, video in videos.items():
        np.save(directory / f"{video_id}.npy", video.features.frames)
        np.save(cache.get_regions_path(directory, video_id), video.features.regions)
        np.save(cache.get_boxes_path(directory, video_id), video.features.boxes)
    return directory


def build_grounding_dataset(directory, videos):
    """Writes the sources under `directory`, and returns the dataset built from them."""
    rows = [
        (video_id, text, question.answer)
        for video_id, video in videos.items()
        for text, question in video.questions.items()
    ]
    tables = {
        split: samples.write_table(
            directory / f"{split}.csv", [row for row in rows if row[0].startswith(split)]
        )
        for split in VIDEO_COUNTS
    }
    texts = [text for row in rows for text in row[1:]]
    return build_dataset(
        directory / "data",
        **tables,
        features=write_features(directory / "features", videos),
        word_vectors=samples.write_word_vectors(directory / "vectors.txt", texts),
    )
