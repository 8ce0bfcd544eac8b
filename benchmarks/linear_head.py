"""Fits a linear classifier on a `--backbone blip` dataset's stored states, as a baseline.

    python benchmarks/linear_head.py --data DIR [--split test]

It is a softmax regression on the standardized answer state, alone and with a multiple of BLIP-VQA's
own answer scores added. The L2 penalty and that multiple are selected on the validation split.
"""

import argparse

import mql_tf  # noqa: F401  It must be imported before TensorFlow.

# isort: split
import keras
import numpy as np
import tensorflow as tf

from mql_tf.data.dataset import Dataset
from mql_tf.data.pipeline import BatchingConfig, InputPipeline
from mql_tf.layers.answer_head import score_answers

L2_PENALTIES, SCORE_WEIGHTS, STEP_COUNT = (0.03, 0.1, 0.3), (0.25, 0.5, 0.75, 1.0), 80


def load_split(dataset, split):
    """Returns the answer states, and each question's first label or -1."""
    states, labels = [], []
    pipeline = InputPipeline(dataset, split, BatchingConfig(512, 512, use_states=True))
    for inputs, targets in pipeline.create_dataset():
        question_indices = tf.gather_nd(inputs.sets, inputs.target_indices)
        states.append(tf.gather(inputs.answer_states[:, 0], question_indices))
        labels.append(targets.labels.to_tensor(-1, [None, 1])[:, 0])
    return np.concatenate(states).astype(np.float32), np.concatenate(labels)


def fit_classifier(states, labels, answer_count, l2_penalty):
    normalization = keras.layers.Normalization()
    normalization.adapt(states)
    log_counts = np.log(np.bincount(labels, minlength=answer_count) + 0.5)
    dense = keras.layers.Dense(
        answer_count,
        kernel_initializer="zeros",
        bias_initializer=keras.initializers.Constant(log_counts),
        kernel_regularizer=keras.regularizers.L2(l2_penalty / 2),
    )
    model = keras.Sequential([normalization, dense])
    learning_rate = keras.optimizers.schedules.CosineDecay(0.3, STEP_COUNT)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(learning_rate, 0.9, nesterov=True), loss)
    for _ in range(STEP_COUNT):
        model.train_on_batch(states, labels)
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--split", default="val")
    args = parser.parse_args()
    dataset = Dataset.open(args.data)
    shape, splits = dataset.origin.shape, {"train", "val", args.split}
    vectors = dataset.read_answer_vectors()[:, shape.decoder_columns]
    arrays = {split: load_split(dataset, split) for split in splits}
    states, labels = (x[arrays["train"][1] >= 0] for x in arrays["train"])
    models = {x: fit_classifier(states, labels, shape.answers, x) for x in L2_PENALTIES}

    def compute_accuracy(split, l2_penalty, score_weight):
        states, labels = arrays[split]
        scores = score_answers(tf.constant(states), vectors.T.astype(np.float32))
        return np.mean(np.argmax(models[l2_penalty](states) + score_weight * scores, 1) == labels)

    for weights in ([0.0], SCORE_WEIGHTS):
        grid = [(l2_penalty, weight) for l2_penalty in L2_PENALTIES for weight in weights]
        best = max(grid, key=lambda settings: compute_accuracy("val", *settings))
        accuracies = [f"{x} {compute_accuracy(x, *best):.1%}" for x in sorted(splits - {"train"})]
        print(f"L2 penalty {best[0]}, score weight {best[1]}:", *accuracies)


if __name__ == "__main__":
    main()
