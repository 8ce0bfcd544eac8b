"""The presets, as changes to the defaults in `hyperparameters`, which are the papers' values.

docs/results.md has the commands, scores and run times of the default presets.
"""

import math
from typing import Any

from mql_tf.config.fields import Settings

_MIN_STEPS_PER_EPOCH, _MIN_QUESTIONS_PER_BATCH = 24, 8

_HTREEMN_PAPER: Settings = {}
_MQL_PAPER: Settings = {
    "dropout": 0.1,
    "batch_size": 16,
    "clip_norm": 0.0,
    "epochs": 30,
    "patience": 30,
}
_BASELINE_DEFAULT: Settings = {
    "width": 128,
    "dropout": 0.3,
    "word_dropout": 0.1,
    "components": 256,
    "feature_noise": 1.0,
    "answer_text": True,
    "answer_tower": True,
    "use_states": True,
    "state_dropout": 0.5,
    "batch_size": 256,
    "questions_per_video": 8,
    "weight_decay": 0.3,
    "label_smoothing": 0.2,
    "learning_rate": 0.004,
    "averaging": 0.998,
    "epochs": 30,
    "patience": 3,
}
_TREE_DEFAULT: Settings = {
    "width": 128,
    "dropout": 0.3,
    "word_dropout": 0.1,
    "components": 256,
    "feature_noise": 1.0,
    "answer_text": True,
    "answer_tower": True,
    "use_states": True,
    "state_dropout": 0.5,
    "batch_size": 256,
    "questions_per_video": 8,
    "weight_decay": 0.3,
    "label_smoothing": 0.2,
    "learning_rate": 0.004,
    "averaging": 0.998,
    "epochs": 30,
    "patience": 3,
    "word_context": True,
    "carry": 0.6,
}
_JOINED_DEFAULT: Settings = {
    "width": 128,
    "dropout": 0.3,
    "word_dropout": 0.1,
    "components": 256,
    "feature_noise": 1.0,
    "answer_text": True,
    "answer_tower": True,
    "use_states": True,
    "state_dropout": 0.5,
    "batch_size": 52,
    "questions_per_video": 10,
    "weight_decay": 0.3,
    "label_smoothing": 0.2,
    "learning_rate": 0.004,
    "averaging": 0.998,
    "epochs": 30,
    "patience": 3,
    "companions": "varied",
    "separation": 0.5,
}
_SQL_DEFAULT: Settings = {
    "width": 128,
    "dropout": 0.1,
    "word_dropout": 0.1,
    "components": 256,
    "feature_noise": 1.0,
    "answer_text": True,
    "answer_tower": True,
    "use_states": True,
    "state_dropout": 0.5,
    "batch_size": 256,
    "questions_per_video": 8,
    "weight_decay": 0.3,
    "label_smoothing": 0.2,
    "learning_rate": 0.003,
    "averaging": 0.998,
    "epochs": 30,
    "patience": 4,
    "blocks": 2,
    "heads": 4,
    "feed_forward": 256,
    "readout": "attention",
    "warmup_steps": 30,
}
# Attention to companion questions is learned only with `width` 256 and `video_dropout` > 0.
_MQL_DEFAULT: Settings = {
    "width": 256,
    "dropout": 0.1,
    "word_dropout": 0.1,
    "answer_text": True,
    "answer_tower": True,
    "use_states": True,
    "state_dropout": 0.5,
    "batch_size": 16,
    "questions_per_video": 5,
    "weight_decay": 0.3,
    "label_smoothing": 0.2,
    "learning_rate": 0.001,
    "averaging": 0.998,
    "epochs": 30,
    "patience": 3,
    "blocks": 2,
    "heads": 4,
    "feed_forward": 512,
    "readout": "attention",
    "warmup_steps": 100,
    "normalize": True,
    "feature_dropout": 0.5,
    "video_dropout": 0.6,
    "companions": "varied",
    "separation": 0.15,
}
# With question states, a model fits the training set within two epochs at the settings above.
# These replace them, except in `mql` and `sql`.
STATE_OVERRIDES: Settings = {
    "dropout": 0.5,
    "word_dropout": 0.2,
    "feature_noise": 2.0,
    "weight_decay": 1.0,
    "learning_rate": 0.002,
}

TREE = {"paper": _HTREEMN_PAPER, "default": _TREE_DEFAULT}
HTREEMN_BASELINE = {"paper": _HTREEMN_PAPER, "default": _BASELINE_DEFAULT}
MQL_BASELINE = {"paper": _MQL_PAPER, "default": _BASELINE_DEFAULT}
JOINED = {"paper": _MQL_PAPER, "default": _JOINED_DEFAULT}  # For `JoinedModel` subclasses.
MQL = {"paper": _MQL_PAPER, "default": _MQL_DEFAULT}
SQL = {"paper": _MQL_PAPER, "default": _SQL_DEFAULT}


def get_small_dataset_overrides(
    preset: Settings, set_size: int, question_count: int
) -> dict[str, Any]:
    """Returns overrides if `preset` gives fewer than `_MIN_STEPS_PER_EPOCH` steps per epoch.

    They reduce `batch_size` and raise `patience`, as a small split's accuracy has high variance.
    """
    questions_per_batch = max(question_count // _MIN_STEPS_PER_EPOCH, _MIN_QUESTIONS_PER_BATCH)
    batch_size = math.ceil(questions_per_batch / set_size)
    return {"batch_size": batch_size, "patience": 10} if batch_size < preset["batch_size"] else {}
