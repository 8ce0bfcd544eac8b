"""The papers' baselines for one question. Each returns its vector and attention weights."""

import numpy as np

from tests.references.common import apply_linear, relu, select_scope, sigmoid, softmax
from tests.references.htreemn import run_lstm as run_lstm_cell


def run_lstm(weights, name, inputs):
    return run_lstm_cell(select_scope(weights, f"{name}/lstm_cell"), inputs)


def run_gru(weights, name, inputs, betas=None):
    w, states = select_scope(weights, f"{name}/gru_cell"), []
    h = np.zeros(len(w["recurrent_kernel"]))
    for x, beta in zip(inputs, np.ones(len(inputs)) if betas is None else betas, strict=True):
        xz, xr, xh = np.split(x @ w["kernel"] + w["bias"][0], 3)
        hz, hr, hh = np.split(h @ w["recurrent_kernel"] + w["bias"][1], 3)
        z = sigmoid(xz + hz)
        h = (1 - beta) * h + beta * (z * h + (1 - z) * np.tanh(xh + sigmoid(xr + hr) * hh))
        states.append(h)
    return np.array(states)


def run_bidirectional(cell, weights, name, inputs):
    backward_states = cell(weights, f"{name}/backward", inputs[::-1])[::-1]
    return np.hstack([cell(weights, f"{name}/forward", inputs), backward_states])


def encode_question(weights, words):
    forward_states, backward_states = np.hsplit(
        run_bidirectional(run_gru, weights, "gru", words), 2
    )
    return np.hstack([forward_states[-1], backward_states[0]])


def apply_attention(weights, name, u, items, prior=1):
    hidden_states = np.tanh(
        apply_linear(weights, f"{name}/w_q", u) + apply_linear(weights, f"{name}/w_v", items)
    )
    p = softmax(hidden_states @ weights[f"{name}/w_p"][:, 0]) * prior
    return p / p.sum() @ items, p / p.sum()


def encode_simple(weights, frames, regions, words):
    u = run_lstm(weights, "reader", words)[-1]
    context, p = apply_attention(
        weights, "attention", u, run_bidirectional(run_lstm, weights, "frame_encoder", frames)
    )
    return np.tanh(apply_linear(weights, "join", np.hstack([u, context]))), {"frames": [p]}


def encode_e_sa(weights, frames, regions, words):
    states = run_lstm(weights, "reader", words)
    video = run_bidirectional(run_lstm, weights, "frame_encoder", frames)
    context, p = zip(
        *(apply_attention(weights, "attention", state, video) for state in states), strict=True
    )
    last_states = np.hstack([states[-1], run_lstm(weights, "accumulator", context)[-1]])
    return np.tanh(apply_linear(weights, "join", last_states)), {"frames": p}


def encode_e_ss(weights, frames, regions, words):
    lower_states = run_lstm(weights, "lower", np.pad(frames, [(0, len(words)), (0, 0)]))
    padded_words = np.pad(words, [(len(frames), 0), (0, 0)])
    return run_lstm(weights, "upper", np.hstack([lower_states, padded_words]))[-1], {}


def encode_san(weights, frames, regions, words):
    attended_regions, last_hop_weights = [], []
    for boxes in regions if regions.size else frames[:, None]:
        u = encode_question(weights, words)
        items = np.tanh(apply_linear(weights, "region_stream", boxes))
        for hop in ("hop_0", "hop_1"):
            context, p = apply_attention(weights, hop, u, items)
            u = u + context
        attended_regions.append(u)
        last_hop_weights.append(p)
    return run_gru(weights, "fusion", attended_regions)[-1], {
        "regions": last_hop_weights
    } if regions.size else {}


def detect_concepts(weights, frames):
    return softmax(apply_linear(weights, "detector", frames.mean(0)))


def encode_mlan(weights, frames, regions, words):
    u, concepts = encode_question(weights, words), weights["concepts"]
    concept_vectors = np.tanh(apply_linear(weights, "embedding", concepts))
    semantic_context, _ = apply_attention(
        weights, "semantic", u, concept_vectors, detect_concepts(weights, frames)
    )
    visual_context, p = apply_attention(
        weights, "visual", u, run_bidirectional(run_gru, weights, "context", frames)
    )
    return (u + semantic_context) * (u + visual_context), {"frames": [p]}


def encode_r_stan(weights, frames, regions, words):
    u, attention = encode_question(weights, words), {"frames": []}
    for _ in range(2):
        x = np.tanh(apply_linear(weights, "frame_stream", frames))
        if regions.size:
            items = np.tanh(apply_linear(weights, "region_stream", regions))
            context, attention["regions"] = zip(
                *(apply_attention(weights, "spatial", u, boxes) for boxes in items), strict=True
            )
            x = np.hstack([x, context])
        h = run_bidirectional(run_gru, weights, "context", x)
        attention["frames"].append(betas := apply_attention(weights, "temporal", u, h)[1])
        u = u + run_gru(weights, "gated", h, betas)[-1]
    return u, attention


def encode_set(weights, vectors, set_size):
    """Returns the MQL form's vector per question of a set, from the baseline's `vectors`."""
    slots = np.pad(vectors, [(0, set_size - len(vectors)), (0, 0)])
    shared_vector = relu(apply_linear(weights, "shared", slots.ravel()))
    pairs = np.array([np.hstack([shared_vector, vector]) for vector in vectors])
    return relu(apply_linear(weights, "specific", relu(apply_linear(weights, "joint", pairs))))
