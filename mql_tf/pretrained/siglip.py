"""SigLIP B/16 (Zhai et al. 2023): image and text encoders with a shared embedding space."""

import string
from collections.abc import Callable, Sequence
from typing import ClassVar

import numpy as np
import tensorflow as tf
import tensorflow_text as text

from mql_tf.pretrained import assets
from mql_tf.pretrained.backbone import PatchEncoder
from mql_tf.pretrained.pre_norm import NUM_HEADS, Encoder, EncoderSpec, FeedForward, PatchEmbedding
from mql_tf.pretrained.transformer import Checkpoint, apply_dense

_HIDDEN_SIZE, _PATCH_SIZE, _GRID_SIZE = 768, 16, 14
_HEAD_DIM = _HIDDEN_SIZE // NUM_HEADS
_TEXT_LENGTH, _EOS_ID = 64, 1  # A text is always padded to this length, with the EOS token.
_BATCH_SIZE = 32
_SPEC = EncoderSpec(["q_proj", "k_proj", "v_proj"], "out_proj", epsilon=1e-6, approximate_gelu=True)
_POSITIONS_NAME = "embeddings.position_embedding.weight"


class SiglipText:
    def __init__(self, dtype: str) -> None:
        directory = assets.fetch_siglip()
        checkpoint = Checkpoint(directory / "model.safetensors", "text_model.", dtype)
        self._tokenizer = text.SentencepieceTokenizer((directory / "spiece.model").read_bytes())
        self._embeddings = checkpoint.load_variable("embeddings.token_embedding.weight")
        self._encoder = Encoder(checkpoint, _SPEC, _POSITIONS_NAME, "final_layer_norm")
        self._head = checkpoint.load_linear("head")

    def compute_text_embeddings(self, texts: Sequence[str]) -> np.ndarray:
        punctuation_table = str.maketrans("", "", string.punctuation)
        normalized_texts = [" ".join(t.lower().translate(punctuation_table).split()) for t in texts]
        token_ids = self._tokenizer.tokenize(normalized_texts)
        ids = token_ids[:, : _TEXT_LENGTH - 1].to_tensor(_EOS_ID, shape=[None, _TEXT_LENGTH])
        batches = (ids[start : start + _BATCH_SIZE] for start in range(0, len(texts), _BATCH_SIZE))
        return np.concatenate(list(map(self._encode_token_ids, batches)))

    @tf.function(input_signature=[tf.TensorSpec([None, _TEXT_LENGTH], tf.int32)], autograph=False)
    def _encode_token_ids(self, ids: tf.Tensor) -> tf.Tensor:
        last_hidden = self._encoder(tf.gather(self._embeddings, ids))[:, -1]
        return tf.cast(apply_dense(last_hidden, self._head), tf.float32)


class Siglip:
    image_size = _PATCH_SIZE * _GRID_SIZE
    width = _HIDDEN_SIZE
    weights = assets.SIGLIP
    layer = "attention pooling"
    text_tower = SiglipText
    patch_encoder: ClassVar[type[PatchEncoder] | None] = None
    fetch_weights: Callable[[], object] = staticmethod(assets.fetch_siglip)

    def __init__(self, dtype: str) -> None:
        checkpoint = Checkpoint(assets.fetch_siglip() / "model.safetensors", "vision_model.", dtype)
        self._dtype = dtype
        self._patch_embedding = PatchEmbedding(checkpoint)
        self._encoder = Encoder(checkpoint, _SPEC, _POSITIONS_NAME, "post_layernorm")

        # The pooling query is constant, so it is folded into the key kernel, and the values are
        # projected after pooling. Pooling a region costs 0.1% of an image's FLOPs.
        kernels = checkpoint.read_array("head.attention.in_proj_weight")
        biases = checkpoint.read_array("head.attention.in_proj_bias")
        query_kernel, key_kernel, value_kernel = np.split(kernels, 3)
        query_bias, _, value_bias = np.split(biases, 3)
        probe = checkpoint.read_array("head.probe").ravel()
        query = (query_kernel @ probe + query_bias).reshape(NUM_HEADS, -1)
        per_head_shape = (NUM_HEADS, _HEAD_DIM, _HIDDEN_SIZE)
        probes = np.einsum("hd,hdw->wh", query, key_kernel.reshape(per_head_shape))
        self._probes = checkpoint.create_variable(probes)
        self._value_kernel = checkpoint.create_variable(value_kernel.reshape(per_head_shape))
        self._value_bias = checkpoint.create_variable(value_bias)
        self._output_projection = checkpoint.load_linear("head.attention.out_proj")
        self._feed_forward = FeedForward(checkpoint, _SPEC, "head", "layernorm")

    def compute_feature_maps(self, images: tf.Tensor) -> tf.Tensor:
        """Returns the final patch tokens: `[images, 14, 14, 768]`."""
        x = self._encoder(self._patch_embedding(tf.cast(images, tf.float32) / 127.5 - 1))
        return tf.reshape(x, [-1, _GRID_SIZE, _GRID_SIZE, _HIDDEN_SIZE])

    def pool_features(self, maps: tf.Tensor) -> tf.Tensor:
        tokens = tf.reshape(tf.cast(maps, self._dtype), [-1, _GRID_SIZE**2, _HIDDEN_SIZE])
        scores = tf.cast(tf.transpose(tf.matmul(tokens, self._probes), [0, 2, 1]), tf.float32)
        weights = tf.cast(tf.nn.softmax(scores * _HEAD_DIM**-0.5), self._dtype)
        pooled_values = tf.einsum("ihw,hdw->ihd", tf.matmul(weights, tokens), self._value_kernel)
        x = tf.reshape(pooled_values, [-1, _HIDDEN_SIZE]) + self._value_bias
        x = apply_dense(x, self._output_projection)
        return tf.cast(self._feed_forward(x), tf.float32)
