"""MQL's Fig. 2–3 and Eq. 1, for one set of questions, with no padding and no masks."""

import numpy as np

from tests.references.common import (
    apply_linear,
    compute_classifier_logits,
    relu,
    select_scope,
    sigmoid,
    softmax,
)


def run_gru(weights, words):
    h = np.zeros(len(weights["recurrent_kernel"]))
    for word in words:
        xz, xr, xh = np.split(word @ weights["kernel"] + weights["bias"][0], 3)
        hz, hr, hh = np.split(h @ weights["recurrent_kernel"] + weights["bias"][1], 3)
        z = sigmoid(xz + hz)
        h = z * h + (1 - z) * np.tanh(xh + sigmoid(xr + hr) * hh)
    return h


def apply_layer_norm(weights, name, x):
    normalized_x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    return normalized_x * weights[f"{name}/gamma"] + weights[f"{name}/beta"]


def apply_block(weights, num_heads, x):
    qkv_heads = (
        np.split(p, num_heads, -1)
        for p in np.split(apply_linear(weights, "query_key_value", x), 3, -1)
    )
    attended_values = [
        softmax(q @ k.T / np.sqrt(q.shape[1])) @ v for q, k, v in zip(*qkv_heads, strict=True)
    ]
    x = apply_layer_norm(
        weights, "attention_norm", x + apply_linear(weights, "merge", np.hstack(attended_values))
    )
    hidden_states = apply_linear(weights, "contract", relu(apply_linear(weights, "expand", x)))
    return apply_layer_norm(weights, "output_norm", x + hidden_states)


def compute_logits(config, weights, frames, regions, questions):
    """Returns one row of logits per question."""

    def embed_token(stream, segment_id, position_index, x):
        offset = weights["segments"][segment_id] + weights["positions"][position_index]
        return relu(apply_linear(weights, f"{stream}_stream", x)) + offset

    def encode_question(words):
        forward_weights, backward_weights = (
            select_scope(weights, f"gru/{d}/gru_cell") for d in ("forward", "backward")
        )
        return np.hstack([run_gru(forward_weights, words), run_gru(backward_weights, words[::-1])])

    members = questions
    if config.padding == "duplicate":
        members = (questions * config.set_size)[: config.set_size]
    x = [embed_token("question", 0, 0, encode_question(question.words)) for question in members]
    x += [embed_token("frame", 1, i + 1, frame) for i, frame in enumerate(frames)]
    x += [embed_token("region", 2, i + 1, box) for i, boxes in enumerate(regions) for box in boxes]
    x = first_block_output = apply_block(
        select_scope(weights, "block_0"), config.heads, np.array(x)
    )
    for index in range(1, config.blocks):
        x = apply_block(select_scope(weights, f"block_{index}"), config.heads, x)
    if config.readout == "attention":
        pooled_vector = softmax(apply_linear(weights, "readout/score", x)[:, 0]) @ x
    else:
        pooled_vector = np.insert(
            x, [len(members)] * (config.set_size - len(members)), 0, 0
        ).ravel()
    shared_vector = apply_linear(
        weights, "readout/contract", relu(apply_linear(weights, "readout/expand", pooled_vector))
    )
    pairs = np.array(
        [np.hstack([shared_vector, vector]) for vector in first_block_output[: len(questions)]]
    )
    return compute_classifier_logits(
        weights,
        relu(apply_linear(weights, "specific", relu(apply_linear(weights, "joint", pairs)))),
    )
