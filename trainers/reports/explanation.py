"""The page of `mql ask --explain` (HTreeMN, Fig. 7 and 11)."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from mql_tf.features.extractor import VideoFeatures
from mql_tf.io import files
from mql_tf.serving.arguments import RankedAnswers, is_feature_file
from mql_tf.serving.ask import Answerer
from mql_tf.text.parsing.trees import ParsedQuestion, Tree
from mql_tf.video import previews
from mql_tf.video.clip import Clip, format_time
from trainers.reports import pages

_IMAGE_SIZE = 192
_MAX_BOXES = 3  # Per frame.
_LEVEL_HEIGHT, _CHARACTER_WIDTH, _NODE_SPACING = 46, 8.5, 30  # Tree layout, in pixels.


@dataclasses.dataclass(frozen=True)
class _Node:
    label: str
    text: str
    visual: bool
    height: int
    x: float
    children: list[_Node]


@dataclasses.dataclass(frozen=True)
class ExplainedAnswers:
    clip: Clip
    video: VideoFeatures
    answers: RankedAnswers  # With an `explanation`.


def write_explanation(
    path: files.PathLike, answerer: Answerer, video_path: str, results: Sequence[ExplainedAnswers]
) -> None:
    """Writes the HTML page for `results`, whose clips are parts of `video_path`."""
    clips = list(dict.fromkeys(result.clip for result in results))
    frames = [_read_frames(answerer, clip) for clip in clips]
    sections = []
    for result in results:
        video = answerer.video_loader.update_features(result.video)
        boxes = None if video.boxes is None else video.boxes[answerer.frame_indices]
        section = _create_section(result.answers, answerer.manifest.attention_rows, boxes)
        sections.append(section | {"clip_index": clips.index(result.clip)})
    pages.write_page(
        path,
        "explanation.html",
        title=f"{answerer.name} on {video_path.rstrip('/').rpartition('/')[2]}",
        blind=answerer.blind,
        frames=frames,
        frame_count=len(answerer.frame_indices),
        has_images=not is_feature_file(video_path),
        level_height=_LEVEL_HEIGHT,
        questions=sections,
    )


def _read_frames(answerer: Answerer, clip: Clip) -> list[tuple[str, str]]:
    """Returns each input frame's label, which is its time if it has one, and its image's URL."""
    sample_count, indices = answerer.get_frame_selection()
    labels, urls = [str(index + 1) for index in range(sample_count)], [""] * sample_count
    if not is_feature_file(clip.path):
        urls = previews.read_thumbnails(clip, sample_count, _IMAGE_SIZE, keep_aspect_ratio=False)
        if (times := previews.read_frame_times(clip, sample_count)) is not None:
            labels = list(map(format_time, times))
    return [(labels[index], urls[index]) for index in indices]


def _create_section(
    answers: RankedAnswers, row_type: str, boxes: np.ndarray | None
) -> dict[str, Any]:
    explanation = answers.explanation
    assert explanation is not None
    nodes = _layout_tree(explanation.parse) if explanation.parse else []
    weights = np.zeros((0, 1)) if explanation.frames is None else explanation.frames
    row_labels = {
        "nodes": [f"{node.label}: {node.text}" if node.children else node.text for node in nodes],
        "words": explanation.tokens,
        "steps": [f"step {index + 1}" for index in range(len(weights))],
        "question": ["the question"],
    }[row_type]
    rows = zip(row_labels, weights, strict=False)
    regions = explanation.regions
    return {
        "text": explanation.question,
        "answers": answers,
        "nodes": nodes,
        "rows": [(label, row.tolist()) for label, row in rows if row.any()],
        "max_weight": float(weights.max(initial=0)),
        "boxes": [] if regions is None or boxes is None else _select_top_boxes(regions, boxes),
        "companions": explanation.companions,
    }


def _layout_tree(parse: ParsedQuestion) -> list[_Node]:
    """Returns positioned nodes in `Tree.get_parent_indices` order: words, then phrases."""
    leaves: list[_Node] = []
    phrase_nodes: list[_Node] = []

    def layout_subtree(tree: Tree) -> _Node:
        if not tree.children:
            left_x = leaves[-1].x + _compute_half_width(leaves[-1].text) if leaves else 0
            x = left_x + _compute_half_width(tree.word)
            leaves.append(_Node(tree.label, tree.word, parse.visual_mask[len(leaves)], 0, x, []))
            return leaves[-1]
        children = list(map(layout_subtree, tree.children))
        text, is_visual = " ".join(c.text for c in children), any(c.visual for c in children)
        height, x = 1 + max(c.height for c in children), (children[0].x + children[-1].x) / 2
        phrase_nodes.append(_Node(tree.label, text, is_visual, height, x, children))
        return phrase_nodes[-1]

    layout_subtree(parse.tree)
    return leaves + phrase_nodes


def _compute_half_width(word: str) -> float:
    return (max(len(word), 4) * _CHARACTER_WIDTH + _NODE_SPACING) / 2


def _select_top_boxes(weights: np.ndarray, boxes: np.ndarray) -> list[list[dict[str, float]]]:
    """Returns each frame's top boxes by ascending weight, so the highest is drawn on top."""
    max_weight = max(weights.max(), 1e-9)

    def create_box(weight: np.floating, coordinates: np.ndarray) -> dict[str, float]:
        top, left, bottom, right = (100 * coordinates).tolist()
        edges = {"top": top, "left": left, "bottom": bottom, "right": right}
        return edges | {"weight": float(weight), "relative_weight": float(weight / max_weight)}

    return [
        [create_box(row[index], frame_boxes[index]) for index in row.argsort()[-_MAX_BOXES:]]
        for row, frame_boxes in zip(weights, boxes, strict=True)
    ]
