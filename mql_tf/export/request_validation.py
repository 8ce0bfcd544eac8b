"""Request validation as graph ops, because TF Serving cannot run Python."""

import tensorflow as tf

from mql_tf.config import limits

Tensors = dict[str, tf.Tensor]


def _assert_all(condition: tf.Tensor, message: str) -> tf.Operation:
    return tf.debugging.Assert(tf.reduce_all(condition), [message])


def validate_sizes(request: Tensors) -> list[tf.Operation]:
    questions_shape = tf.shape(request["questions"])
    assertions = [
        _assert_all(tf.reduce_any(request["questions"] != ""), "the request contains no question"),
        _assert_all(
            questions_shape[1] <= limits.MAX_QUESTIONS_PER_VIDEO,
            f"a video may have at most {limits.MAX_QUESTIONS_PER_VIDEO} questions",
        ),
    ]
    for name, value in request.items():
        axis_count = 1 if name in ("frames", "regions") else 2
        shapes_match = tf.shape(value)[:axis_count] == questions_shape[:axis_count]
        message = f"{name} and questions differ in their leading dimensions"
        assertions.append(_assert_all(shapes_match, message))
        if value.dtype.is_floating:
            message = f"{name} must be finite and within float16's range"
            assertions.append(_assert_all(tf.abs(value) <= tf.float16.max, message))
    if "choice_embeddings" in request:
        shapes_match = tf.shape(request["choice_embeddings"])[2] == tf.shape(request["choices"])[2]
        message = "choice_embeddings must have one row for each choice"
        assertions.append(_assert_all(shapes_match, message))
    return assertions


def validate_lengths(rows: tf.RaggedTensor, max_length: int, item_name: str) -> tf.RaggedTensor:
    lengths = rows.row_lengths()
    message = f"a question must have from 1 to {max_length} {item_name}"
    with tf.control_dependencies([_assert_all((lengths > 0) & (lengths <= max_length), message)]):
        row_splits = tf.identity(rows.row_splits)
        return tf.RaggedTensor.from_row_splits(tf.identity(rows.values), row_splits, validate=False)


def unpad_states(states: tf.Tensor, tokens: tf.RaggedTensor) -> tf.RaggedTensor:
    """Maps `[questions, max_tokens, ...]` to `[questions, (tokens), ...]`."""
    lengths, row_count = tokens.row_lengths(), tf.shape(states, tf.int64)[1]
    padding_mask = tf.sequence_mask(lengths, row_count)
    has_zero_padding = tf.reduce_all(tf.boolean_mask(states, ~padding_mask) == 0)
    message = "word_states must have one row for each token, and then only zeros"
    with tf.control_dependencies([_assert_all((lengths <= row_count) & has_zero_padding, message)]):
        return tokens.with_values(tf.boolean_mask(states, padding_mask))


def parse_trees(
    parents: tf.Tensor, visual_mask: tf.Tensor, question_indices: tf.Tensor, tokens: tf.RaggedTensor
) -> tuple[tf.RaggedTensor, tf.RaggedTensor]:
    """Validates and unpads `parents` and `visual_mask`. A tree ends at its root, the first -1."""
    parents = tf.gather_nd(parents, question_indices)
    visual_mask = tf.gather_nd(visual_mask, question_indices)
    token_counts = tf.cast(tokens.row_lengths(), tf.int32)[:, None]
    node_counts = tf.reduce_sum(tf.cast(parents >= 0, tf.int32), 1, keepdims=True) + 1
    node_indices = tf.range(tf.shape(parents)[1])
    is_valid_parent = tf.where(
        node_indices < node_counts - 1,
        (parents > node_indices) & (parents >= token_counts) & (parents < node_counts),
        parents == -1,
    )
    node_offsets = tf.shape(parents)[1] * tf.range(tf.size(token_counts))[:, None]
    phrase_ids = tf.unique(tf.boolean_mask(parents + node_offsets, parents >= 0)).y
    assertions = [
        _assert_all(
            tf.reduce_all(is_valid_parent)
            & tf.reduce_all((node_counts >= token_counts) & (node_counts <= tf.shape(parents)[1]))
            & (tf.size(phrase_ids) == tf.reduce_sum(node_counts - token_counts)),
            "parents must be a tree over the question's tokens, each phrase after its children",
        ),
        _assert_all(
            node_counts <= 4 * limits.MAX_TOKENS_PER_QUESTION, "parents has too many nodes per tree"
        ),
        _assert_all(
            tf.reduce_sum(tf.cast(visual_mask >= 0, tf.int32), 1, keepdims=True) == token_counts,
            "visual must have one mask value for each token",
        ),
    ]
    with tf.control_dependencies(assertions):
        parents, visual_mask = tf.identity(parents), tf.identity(visual_mask)
    ragged_parents = tf.ragged.boolean_mask(parents, node_indices < node_counts)
    return ragged_parents, tf.ragged.boolean_mask(visual_mask, visual_mask >= 0)
