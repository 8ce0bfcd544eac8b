"""Generates the demo's videos, of colored shapes crossing a background, and their questions."""

import csv
import itertools
import pathlib
import random

import av
import cv2
import numpy as np

_FRAME_SIZE, _FRAME_COUNT = 128, 8
_COLORS = {"red": (220, 30, 30), "green": (30, 190, 50), "blue": (40, 80, 240)}
_BACKGROUNDS = {"white": (240, 240, 240), "black": (15, 15, 15)}
_VERTEX_COUNTS = {"triangle": 3, "square": 4, "circle": 48}
_SHAPE_COUNTS = {"one": 1, "two": 2}
# No question contains another's answer, so companions cannot leak it.
QUESTIONS = {
    "shape": ("What shape is moving?", "Which shape crosses the picture?"),
    "color": ("What color is the moving shape?", "What is the color of the object?"),
    "background": ("What color is the background?", "What is the color of the ground?"),
    "count": ("How many shapes are there?", "How many objects are moving?"),
}


def generate_dataset(directory: pathlib.Path, video_count: int) -> None:
    """Writes `videos/*.mp4` and `questions.csv` deterministically."""
    rng = random.Random(0)
    attribute_values = _VERTEX_COUNTS, _COLORS, _BACKGROUNDS, _SHAPE_COUNTS
    combinations = itertools.cycle(itertools.product(*attribute_values))
    (directory / "videos").mkdir(parents=True, exist_ok=True)
    with open(directory / "questions.csv", "w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["video", "question", "answer"])
        for index, attributes in enumerate(itertools.islice(combinations, video_count)):
            name = f"clip{index:03}"
            _render_video(directory / "videos" / f"{name}.mp4", rng, *attributes)
            for paraphrases, answer in zip(QUESTIONS.values(), attributes, strict=True):
                writer.writerow([name, rng.choice(paraphrases), answer])


def _render_video(
    path: pathlib.Path, rng: random.Random, shape: str, color: str, background: str, count_word: str
) -> None:
    shape_count, radius = _SHAPE_COUNTS[count_word], rng.uniform(20, 26)
    angles = 2 * np.pi * (np.arange(_VERTEX_COUNTS[shape]) + 0.5) / _VERTEX_COUNTS[shape]
    angles += rng.uniform(-0.15, 0.15)
    polygon = radius * np.stack([np.sin(angles), np.cos(angles)], 1)
    row_height = _FRAME_SIZE / shape_count
    y_positions = [row_height * (row + 0.5) + rng.uniform(-5, 5) for row in range(shape_count)]
    left_to_right = np.linspace(32, _FRAME_SIZE - 32, _FRAME_COUNT)
    x_trajectories = [left_to_right[:: rng.choice([1, -1])] for _ in y_positions]
    with av.open(str(path), "w") as container:
        stream = container.add_stream(
            "mpeg4", rate=8, width=_FRAME_SIZE, height=_FRAME_SIZE, bit_rate=10**6
        )
        for frame_index in range(_FRAME_COUNT):
            image = np.full((_FRAME_SIZE, _FRAME_SIZE, 3), _BACKGROUNDS[background], np.uint8)
            for y, x_positions in zip(y_positions, x_trajectories, strict=True):
                vertices = np.round(polygon + (x_positions[frame_index], y)).astype(np.int32)
                cv2.fillPoly(image, [vertices], _COLORS[color], cv2.LINE_AA)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        container.mux(stream.encode())
