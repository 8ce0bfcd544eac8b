"""Confidence intervals by resampling videos and seeds.

One video's questions are not independent, and neither are one seed's scores.
"""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

RESAMPLE_COUNT = 2000
# More videos are resampled in random groups, which has the same variance in bounded memory.
_MAX_GROUP_COUNT = 4096


class Estimate(NamedTuple):
    """A mean with its 95% percentile interval."""

    mean: float
    lower_bound: float
    upper_bound: float


class Samples(NamedTuple):
    mean: float
    resampled_means: np.ndarray

    def __sub__(self, other: Samples) -> Samples:
        """Returns the paired difference. Both operands must have the same question mask."""
        return Samples(self.mean - other.mean, self.resampled_means - other.resampled_means)

    def to_estimate(self) -> Estimate:
        return Estimate(self.mean, *np.percentile(self.resampled_means, [2.5, 97.5]).tolist())


class Bootstrap:
    """Reuses one set of resamples of the videos, so that differences are paired."""

    def __init__(self, videos: Sequence[str]) -> None:
        """Resamples `videos`, which has one video ID per question."""
        video_ids, video_indices = np.unique(np.asarray(videos), return_inverse=True)
        rng, self.video_count = np.random.default_rng(0), len(video_ids)
        self._group_count = count = min(self.video_count, _MAX_GROUP_COUNT)
        self._group_indices = rng.permutation(self.video_count)[video_indices] % count
        self._sample_counts = np.empty((RESAMPLE_COUNT, count), np.float32)
        for row in self._sample_counts:
            row[:] = np.bincount(rng.integers(count, size=count), minlength=count)

    def resample_mean(
        self, scores: ArrayLike, mask: np.ndarray | None = None, run_name: str = ""
    ) -> Samples:
        """Resamples the mean of `scores`, `[seeds, questions]` or `[questions]`, within `mask`.

        Scores with different values of `run_name` have independent resamples of their seeds.
        """
        scores = np.atleast_2d(scores)
        mask = np.ones(scores.shape[1], bool) if mask is None else mask
        rows = [mask, *np.where(mask, scores, 0)]
        group_sums = [np.bincount(self._group_indices, row, self._group_count) for row in rows]
        sums = self._sample_counts @ np.transpose(group_sums).astype(np.float32)
        # With n - 1 of n seeds, the resampled variance is unbiased (Rao and Wu 1988).
        rng, seed_count = np.random.default_rng(zlib.crc32(run_name.encode())), len(scores)
        seeds = rng.integers(seed_count, size=(RESAMPLE_COUNT, max(1, seed_count - 1)))
        score_sums, counts = np.take_along_axis(sums[:, 1:], seeds, 1).mean(1), sums[:, 0]
        return Samples(float(scores[:, mask].mean()), score_sums[counts > 0] / counts[counts > 0])

    def estimate_mean(self, scores: ArrayLike, mask: np.ndarray | None = None) -> Estimate:
        return self.resample_mean(scores, mask).to_estimate()
