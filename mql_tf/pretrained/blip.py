"""BLIP-VQA (Li et al. 2022): a ViT, a question encoder that attends to it, and an answer decoder.

A video is the concatenation of its frames' patches, as in the paper's video question answering.
"""

import functools
from typing import ClassVar, NamedTuple

import tensorflow as tf

from mql_tf.pretrained import assets, bert, pre_norm
from mql_tf.pretrained.transformer import (
    AffineWeights,
    Checkpoint,
    apply_dense,
    apply_layer_norm,
    compute_attention,
    split_heads,
)

IMAGE_SIZE, BOS_ID, HIDDEN_SIZE, MAX_LENGTH = 384, 30522, 768, 512
PATCH_COUNT = (IMAGE_SIZE // 16) ** 2 + 1  # Per frame, with the class token.
_NUM_LAYERS = 12
_PIXEL_MEAN, _PIXEL_STDDEV = (122.771, 116.746, 104.094), (68.501, 66.632, 70.323)
_VISION_SPEC = pre_norm.EncoderSpec(["qkv"], "projection", epsilon=1e-5, approximate_gelu=False)

_HEAD_PREFIX = "text_decoder.cls.predictions."

_trace_function = functools.partial(tf.function, autograph=False)
_IDS = tf.TensorSpec([None, None], tf.int64)


class Memory(NamedTuple):
    """Cross-attention keys and values, computed once for all queries."""

    keys_and_values: list[tuple[tf.Tensor, tf.Tensor]]  # By block: [sequences, heads, rows, dim]
    padding_mask: tf.Tensor  # [sequences, rows]


class BlipVision:
    image_size: ClassVar[int] = IMAGE_SIZE
    weights: ClassVar[str] = assets.BLIP

    def __init__(self, dtype: str) -> None:
        checkpoint = _open_checkpoint("vision_model.", dtype)
        self._patch_embedding = pre_norm.PatchEmbedding(checkpoint)
        self._class_embedding = checkpoint.load_variable("embeddings.class_embedding")
        names = "embeddings.position_embedding", "post_layernorm"
        self._encoder = pre_norm.Encoder(checkpoint, _VISION_SPEC, *names)

    def compute_patches(self, images: tf.Tensor) -> tf.Tensor:
        """Maps uint8 RGB `[images, 384, 384, 3]` to float16 `[images, 577, 768]`."""
        patches = self._patch_embedding((tf.cast(images, tf.float32) - _PIXEL_MEAN) / _PIXEL_STDDEV)
        class_tokens = tf.tile(self._class_embedding, [tf.shape(images)[0], 1, 1])
        return tf.cast(self._encoder(tf.concat([class_tokens, patches], 1)), tf.float16)


class BlipText:
    def __init__(self, dtype: str) -> None:
        self._dtype = dtype
        prefixes = "text_encoder.", "text_decoder.bert.", _HEAD_PREFIX
        encoder, decoder, head = (_open_checkpoint(prefix, dtype) for prefix in prefixes)
        self.vocabulary = read_vocabulary()
        self.tokenizer = bert.WordpieceTokenizer(self.vocabulary, MAX_LENGTH)
        self._encoder = bert.Bert(encoder, _NUM_LAYERS, has_cross_attention=True)
        self._decoder = bert.Bert(decoder, _NUM_LAYERS, has_cross_attention=True)
        self._head_dense = head.load_linear("transform.dense")
        self._head_norm = head.load_layer_norm("transform.LayerNorm")
        self._output_weights = load_output_weights(dtype)
        heads = tf.TensorSpec([None, bert.NUM_HEADS, None, HIDDEN_SIZE // bert.NUM_HEADS], dtype)
        memory = Memory([(heads, heads)] * _NUM_LAYERS, tf.TensorSpec([None, None], tf.bool))
        patches = tf.TensorSpec([None, None, HIDDEN_SIZE], tf.float16)
        self.encode_video = _trace_function(self._encode_video, [patches])
        self.encode_questions = _trace_function(self._encode_questions, [memory, _IDS])
        self.compute_states = _trace_function(self._compute_states, [memory, _IDS])
        self.predict_tokens = _trace_function(
            self._predict_tokens, [memory, _IDS, tf.TensorSpec([None, None], tf.bool)]
        )

    def _encode_video(self, patches: tf.Tensor) -> Memory:
        """Projects one video's result of `BlipVision.compute_patches`."""
        states = tf.reshape(tf.cast(patches, self._dtype), [-1, HIDDEN_SIZE])
        projections = [rows[None] for rows in self._encoder.project_memory(states)]
        return _create_memory(projections, tf.ones([1, tf.shape(states)[0]], tf.bool))

    def _encode_questions(self, video: Memory, ids: tf.Tensor) -> Memory:
        """Encodes `[questions, length]` from `tokenizer`, for the decoder."""
        return self._project_questions(self._apply_encoder(video, ids), ids >= 0)

    def _compute_states(self, video: Memory, ids: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the float32 state of each wordpiece of `ids`, and of each answer's start."""
        states = self._apply_encoder(video, ids)
        start_ids = tf.zeros_like(ids[:, :1]) + BOS_ID
        questions = self._project_questions(states, ids >= 0)
        answer_states = self._apply_decoder(questions, start_ids, start_ids >= 0)
        return tf.cast(states, tf.float32), tf.cast(answer_states, tf.float32)

    def _apply_encoder(self, video: Memory, ids: tf.Tensor) -> tf.Tensor:
        def attend_to_video(block_index: int, queries: tf.Tensor) -> tf.Tensor:
            (query_heads,) = split_heads(queries[None], 1, bert.NUM_HEADS)
            return compute_attention(query_heads, *video.keys_and_values[block_index])[0]

        return self._encoder(ids, attend_to_memory=attend_to_video)

    def _project_questions(self, states: tf.Tensor, mask: tf.Tensor) -> Memory:
        projections = self._decoder.project_memory(states)
        return _create_memory([bert.scatter_tokens(x, mask) for x in projections], mask)

    def _predict_tokens(self, questions: Memory, ids: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
        """Returns the next token's float32 log-probabilities wherever `mask` is true, in order.

        `ids` is `[questions × answers, length]`: the same number of answer prefixes for each
        question. Each starts with `BOS_ID`, and is right-padded with -1.
        """
        states = self._apply_decoder(questions, ids, mask)
        # The two start tokens follow the tokenizer's vocabulary, and are never generated.
        logits = apply_dense(states, self._output_weights)[:, : len(self.vocabulary)]
        return tf.nn.log_softmax(tf.cast(logits, tf.float32))

    def _apply_decoder(self, questions: Memory, ids: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
        query_mask = tf.reshape(ids >= 0, [tf.shape(questions.padding_mask)[0], -1])

        def attend_to_question(block_index: int, queries: tf.Tensor) -> tf.Tensor:
            (heads,) = split_heads(bert.scatter_tokens(queries, query_mask), 1, bert.NUM_HEADS)
            keys, values = questions.keys_and_values[block_index]
            key_mask = questions.padding_mask[:, None, None]
            return tf.boolean_mask(compute_attention(heads, keys, values, key_mask), query_mask)

        states = self._decoder(ids, is_causal=True, attend_to_memory=attend_to_question)
        states = tf.boolean_mask(states, tf.boolean_mask(mask, ids >= 0))
        states = tf.nn.gelu(apply_dense(states, self._head_dense))
        return apply_layer_norm(states, self._head_norm, bert.EPSILON)


@functools.lru_cache(maxsize=1)
def load_text_network(dtype: str) -> BlipText:
    """Returns the process's one instance, which takes 1.1 GB in float32."""
    return BlipText(dtype)


def read_vocabulary() -> list[str]:
    return (assets.fetch_blip() / "vocab.txt").read_text("utf-8").splitlines()


def load_output_weights(dtype: str) -> AffineWeights:
    """Returns the kernel `[tokens, 768]` and bias that map a decoder state to logits."""
    head = _open_checkpoint(_HEAD_PREFIX, dtype)
    return head.load_variable("decoder.weight"), head.load_variable("bias")


def _open_checkpoint(prefix: str, dtype: str) -> Checkpoint:
    return Checkpoint(assets.fetch_blip() / "model.safetensors", prefix, dtype)


def _create_memory(projections: list[tf.Tensor], padding_mask: tf.Tensor) -> Memory:
    pairs = (split_heads(x, 2, bert.NUM_HEADS) for x in projections)
    return Memory([(keys, values) for keys, values in pairs], padding_mask)
