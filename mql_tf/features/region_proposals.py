"""Region proposals by Edge Boxes (Zitnick and Dollár 2014)."""

import cv2
import numpy as np

PROPOSALS = "whole frame, then Edge Boxes on Canny edges, suppressed at IoU 0.3"
_FULL_FRAME = (0.0, 0.0, 1.0, 1.0)


def propose_regions(image: np.ndarray, box_count: int) -> np.ndarray:
    """Returns `[box_count, 4]` normalized (top, left, bottom, right) boxes, ordered by score.

    The first box is the full frame, which also pads the result when an image has too few edges.
    """
    boxes = np.tile(np.array(_FULL_FRAME, np.float32), (box_count, 1))
    gray_image = cv2.cvtColor(np.ascontiguousarray(image), cv2.COLOR_RGB2GRAY)
    gray_image = cv2.GaussianBlur(gray_image, (5, 5), 0)
    dx, dy = cv2.Sobel(gray_image, cv2.CV_32F, 1, 0), cv2.Sobel(gray_image, cv2.CV_32F, 0, 1)
    magnitude = np.hypot(dx, dy) * (cv2.Canny(gray_image, 30, 90) > 0)
    if box_count == 1 or not magnitude.any():
        return boxes
    detector = cv2.ximgproc.createEdgeBoxes(beta=0.3, maxBoxes=box_count - 1, minBoxArea=1000)
    orientation = np.arctan2(dy, dx) % np.pi
    proposals, _ = detector.getBoundingBoxes(magnitude / magnitude.max(), orientation)
    height, width = gray_image.shape
    for index, (left, top, box_width, box_height) in enumerate(proposals, start=1):
        corners = np.array([top, left, top + box_height, left + box_width]) - 1  # 1-based.
        boxes[index] = np.clip(corners / [height, width, height, width], 0, 1)
    return boxes
