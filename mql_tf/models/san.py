"""MQL's baseline SAN: stacked attention (Yang et al. 2016) in each frame, then a GRU."""

import tensorflow as tf

from mql_tf.config.hyperparameters import MultiRegionConfig, RegionConfig
from mql_tf.data.batch import Inputs
from mql_tf.layers.attention import Attention
from mql_tf.layers.gru import Gru
from mql_tf.models.base import VideoQaModel
from mql_tf.models.joined import JoinedModel
from mql_tf.models.outputs import EncoderOutput

_HOP_COUNT = 2


class San(VideoQaModel):
    """Applies u ← u + Attention(u, regions) twice per frame, then a GRU over the frames' u."""

    config_class = RegionConfig

    def create_encoder(self) -> None:
        width, dtype = self.config.width, self.dtype_policy
        self.gru = self.create_bidirectional(Gru, self.dimensions.word_width, "gru")
        self.region_dense = self.create_linear(self.feature_width, width, "region_stream")
        self.hops = [Attention(width, dtype=dtype, name=f"hop_{n}") for n in range(_HOP_COUNT)]
        self.fusion = self.create_recurrent(Gru, width, "fusion")

    def encode_questions(self, inputs: Inputs, seed: tf.Tensor | None) -> EncoderOutput:
        regions = inputs.regions if self.region_count else inputs.frames[:, :, None]
        regions = self.apply_dropout(tf.tanh(self.region_dense(regions)), seed, "encoded")
        layout = inputs.get_layout()
        u = self.gru.encode_sentences(inputs.words.values, layout.packing)
        u = tf.tile(u[:, None], [1, self.frame_count, 1])
        for hop in self.hops:
            attended_regions, weights = hop.attend_per_frame(u, layout.question_groups, regions)
            u += attended_regions
        attention = {"regions": weights} if self.region_count else {}
        return EncoderOutput(self.fusion.encode_sequence(u)[:, -1], attention)


class SanMql(JoinedModel, San):
    config_class = MultiRegionConfig
