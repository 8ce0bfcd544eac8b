"""The MQL paper's network (Fig. 2): attention blocks over questions, frames and regions."""

import keras
import tensorflow as tf

from mql_tf.config.hyperparameters import MqlConfig
from mql_tf.data.batch import Inputs
from mql_tf.layers.gru import Gru
from mql_tf.layers.linear import Linear
from mql_tf.layers.readout import Readout
from mql_tf.layers.transformer_block import TransformerBlock
from mql_tf.models.multi_question import MultiQuestionModel, gather_set_members
from mql_tf.models.outputs import AttentionWeights, EncoderOutput

_QUESTION, _FRAME, _REGION = range(3)


class Mql(MultiQuestionModel):
    """A set's tokens are its questions, then the frames, then each frame's regions."""

    config_class = MqlConfig

    @property
    def token_count(self) -> int:
        return self.set_size + self.frame_count * (1 + self.region_count)

    def create_encoder(self) -> None:
        config, dimensions, dtype = self.config, self.dimensions, self.dtype_policy
        width = config.width
        self.gru = self.create_bidirectional(Gru, dimensions.word_width, "gru")
        self.question_dense = self.create_linear(width, width, "question_stream")
        self.frame_dense = self.create_linear(self.feature_width, width, "frame_stream")
        if self.region_count:
            self.region_dense = self.create_linear(self.feature_width, width, "region_stream")
        self.segment_embeddings, self.position_embeddings = (
            self.add_weight((row_count, width), keras.initializers.RandomNormal(0, 0.02), name=name)
            for name, row_count in (("segments", 3), ("positions", 1 + self.frame_count))
        )
        block_sizes = width, config.heads, config.feed_forward
        dropout_rates = config.dropout, config.inner_dropout
        self.blocks = [
            TransformerBlock(*block_sizes, dropout_rates, dtype=dtype, name=f"block_{index}")
            for index in range(config.blocks)
        ]
        readout_sizes = self.token_count, width, config.feed_forward
        self.readout = Readout(
            config.readout, *readout_sizes, config.dropout, dtype=dtype, name="readout"
        )

    def encode_sets(
        self, inputs: Inputs, seed: tf.Tensor | None
    ) -> tuple[tf.Tensor, EncoderOutput]:
        def embed_tokens(
            layer: Linear, x: tf.Tensor, segment_id: int, position_embedding: tf.Tensor
        ) -> tf.Tensor:
            x = self.apply_dropout(tf.nn.relu(layer(x)), seed, layer.name)
            return x + self.segment_embeddings[segment_id] + position_embedding

        positions = self.position_embeddings  # Row 0 is the questions'; row i + 1 is frame i's.
        questions = self.gru.encode_sentences(inputs.words.values, inputs.get_layout().packing)
        questions = embed_tokens(self.question_dense, questions, _QUESTION, positions[0])
        video_tokens = embed_tokens(self.frame_dense, inputs.frames, _FRAME, positions[1:])
        if self.region_count:
            regions = embed_tokens(self.region_dense, inputs.regions, _REGION, positions[1:, None])
            region_token_count = self.frame_count * self.region_count
            regions = tf.reshape(regions, [-1, region_token_count, self.config.width])
            video_tokens = tf.concat([video_tokens, regions], 1)  # [videos, tokens, width]

        member_vectors = gather_set_members(questions, inputs.sets)
        set_video_indices = tf.gather(inputs.video_indices, inputs.sets[:, 0])
        tokens = tf.concat([member_vectors, tf.gather(video_tokens, set_video_indices)], 1)
        paddings = [[0, 0], [0, video_tokens.shape[1]]]
        padding_mask = tf.pad(inputs.sets >= 0, paddings, constant_values=True)

        tokens, weights = self.blocks[0](tokens, padding_mask, seed=seed)
        attention = self._split_attention(tf.gather_nd(weights, inputs.target_indices))
        target_vectors = tf.gather_nd(tokens[:, : self.set_size], inputs.target_indices)
        encoder_output = EncoderOutput(target_vectors, attention)
        for block in self.blocks[1:]:
            tokens, _ = block(tokens, padding_mask, seed=seed)
        return self.readout(tokens, padding_mask, seed=seed), encoder_output

    def _split_attention(self, weights: tf.Tensor) -> AttentionWeights:
        """Splits `[targets, tokens]` by token type."""
        companions, frames, regions = tf.split(weights, [self.set_size, self.frame_count, -1], 1)
        attention = {"frames": frames[:, None]}
        if self.set_size > 1:
            attention["companions"] = companions
        if self.region_count:
            attention["regions"] = tf.reshape(regions, [-1, self.frame_count, self.region_count])
        return attention

    def estimate_activation_count(self, set_count: int, video_count: int) -> int:
        config, token_count = self.config, self.token_count
        block_cost = 16 * config.width + config.feed_forward + 2 * config.heads * token_count
        feature_count = 3 * video_count * token_count * self.dimensions.feature_width
        return int(feature_count + set_count * token_count * block_cost * (config.blocks + 1))
