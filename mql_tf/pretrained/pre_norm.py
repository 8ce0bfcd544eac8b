"""Frozen pre-normalization transformer layers, shared by SigLIP's towers and BLIP's ViT."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from mql_tf.pretrained.transformer import Checkpoint, apply_layer_norm, compute_self_attention

NUM_HEADS, _NUM_LAYERS = 12, 12


class EncoderSpec(NamedTuple):
    input_names: Sequence[str]  # The query, key and value layers of `self_attn`.
    output_name: str
    epsilon: float
    approximate_gelu: bool


# The large matmuls run outside XLA, which is slower at them on a CPU. XLA fuses the ops between
# them, including the bias: on AVX2, oneDNN's matmul with a fused bias has half the throughput.
_jit_compile = functools.partial(tf.function, jit_compile=True, autograph=False)
_apply_norm = _jit_compile(apply_layer_norm)


@_jit_compile
def _apply_attention(projections: tf.Tensor, bias: tf.Tensor, length: int) -> tf.Tensor:
    sequences = tf.reshape(projections + bias, [-1, length, projections.shape[1]])
    return tf.reshape(compute_self_attention(sequences, NUM_HEADS), [-1, bias.shape[0] // 3])


@_jit_compile
def _apply_gelu(x: tf.Tensor, bias: tf.Tensor, approximate: bool) -> tf.Tensor:
    return tf.cast(tf.nn.gelu(tf.cast(x + bias, tf.float32), approximate), x.dtype)


@_jit_compile
def _add_residual(x: tf.Tensor, bias: tf.Tensor, residual: tf.Tensor) -> tf.Tensor:
    return x + bias + residual


class _ResidualLayer:
    """x + f(LayerNorm(x) W₁ + b₁) W₂ + b₂, where f is self-attention or GELU."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        spec: EncoderSpec,
        norm_name: str,
        input_names: Sequence[str],
        output_name: str,
    ) -> None:
        self._spec, self._norm = spec, checkpoint.load_layer_norm(norm_name)
        self._input_kernel, self._input_bias = checkpoint.load_linear(*input_names)
        self._output_kernel, self._output_bias = checkpoint.load_linear(output_name)

    def _apply_layer(self, x: tf.Tensor, apply_function: Callable[..., tf.Tensor]) -> tf.Tensor:
        """`apply_function` is f. It takes the product with W₁, and b₁."""
        normalized_x = _apply_norm(x, self._norm, self._spec.epsilon)
        projections = tf.matmul(normalized_x, self._input_kernel, transpose_b=True)
        hidden_states = apply_function(projections, self._input_bias)
        residual = tf.matmul(hidden_states, self._output_kernel, transpose_b=True)
        return _add_residual(residual, self._output_bias, x)


class _SelfAttention(_ResidualLayer):
    def __init__(self, checkpoint: Checkpoint, spec: EncoderSpec, block: str) -> None:
        *inputs, output = (f"{block}.self_attn.{n}" for n in (*spec.input_names, spec.output_name))
        super().__init__(checkpoint, spec, f"{block}.layer_norm1", inputs, output)

    def __call__(self, x: tf.Tensor, length: int) -> tf.Tensor:
        return self._apply_layer(x, functools.partial(_apply_attention, length=length))


class FeedForward(_ResidualLayer):
    def __init__(self, checkpoint: Checkpoint, spec: EncoderSpec, block: str, norm: str) -> None:
        names = f"{block}.{norm}", [f"{block}.mlp.fc1"], f"{block}.mlp.fc2"
        super().__init__(checkpoint, spec, *names)

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        approximate = self._spec.approximate_gelu
        return self._apply_layer(x, functools.partial(_apply_gelu, approximate=approximate))


class Encoder:
    """Adds position embeddings, then applies the transformer blocks and the final layer norm."""

    def __init__(
        self, checkpoint: Checkpoint, spec: EncoderSpec, positions_name: str, norm_name: str
    ) -> None:
        self._epsilon = spec.epsilon
        self._position_embeddings = checkpoint.load_variable(positions_name)
        self._blocks = [
            (
                _SelfAttention(checkpoint, spec, name),
                FeedForward(checkpoint, spec, name, "layer_norm2"),
            )
            for name in map("encoder.layers.{}".format, range(_NUM_LAYERS))
        ]
        self._last_norm = checkpoint.load_layer_norm(norm_name)

    def __call__(self, embedded_tokens: tf.Tensor) -> tf.Tensor:
        _, length, hidden_size = embedded_tokens.shape
        x = tf.reshape(embedded_tokens + self._position_embeddings, [-1, hidden_size])
        for attention, feed_forward in self._blocks:
            x = feed_forward(attention(x, length))
        return tf.reshape(_apply_norm(x, self._last_norm, self._epsilon), [-1, length, hidden_size])


class PatchEmbedding:
    """Maps `[images, size, size, 3]` to `[images, patches, hidden_size]`."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        kernel = checkpoint.read_array("embeddings.patch_embedding.weight").transpose(2, 3, 1, 0)
        self._patch_size = len(kernel)
        self._kernel = checkpoint.create_variable(kernel.reshape(-1, kernel.shape[-1]))
        self._bias = checkpoint.load_variable("embeddings.patch_embedding.bias")

    def __call__(self, images: tf.Tensor) -> tf.Tensor:
        size, (input_dim, hidden_size) = self._patch_size, self._kernel.shape
        grid_size = images.shape[1] // size
        x = tf.reshape(tf.cast(images, self._kernel.dtype), [-1, size, grid_size, size * 3])
        x = tf.matmul(tf.reshape(tf.transpose(x, [0, 2, 1, 3]), [-1, input_dim]), self._kernel)
        return tf.reshape(x, [-1, grid_size**2, hidden_size]) + self._bias
