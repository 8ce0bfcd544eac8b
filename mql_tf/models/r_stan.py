"""MQL's baseline r-STAN (Zhao et al. 2017): spatial, then temporal attention, in several steps."""

import tensorflow as tf

from mql_tf.config.hyperparameters import MultiRegionConfig, RegionConfig
from mql_tf.data.batch import Inputs
from mql_tf.data.layout.groups import create_singleton_groups
from mql_tf.layers.attention import Attention
from mql_tf.layers.gru import Gru
from mql_tf.models.base import VideoQaModel
from mql_tf.models.joined import JoinedModel
from mql_tf.models.outputs import EncoderOutput

_STEP_COUNT = 2


class RStan(VideoQaModel):
    """Each reasoning step computes, with shared weights:

    s_j = Attention(u, regions of frame j)        h = BiGRU([frame_j, s_j])
    β = the weights of Attention(u, h)            u ← u + the last state of a GRU over h, gated by β
    """

    config_class = RegionConfig
    attention_rows = "steps"

    def create_encoder(self) -> None:
        width, dtype = self.config.width, self.dtype_policy
        self.gru = self.create_bidirectional(Gru, self.dimensions.word_width, "gru")
        self.frame_dense = self.create_linear(self.feature_width, width, "frame_stream")
        if self.region_count:
            self.region_dense = self.create_linear(self.feature_width, width, "region_stream")
            self.spatial_attention = Attention(width, dtype=dtype, name="spatial")
        context_input_dim = 2 * width if self.region_count else width
        self.frame_encoder = self.create_bidirectional(Gru, context_input_dim, "context")
        self.temporal_attention = Attention(width, dtype=dtype, name="temporal")
        self.gated_gru = self.create_recurrent(Gru, width, "gated")

    def encode_questions(self, inputs: Inputs, seed: tf.Tensor | None) -> EncoderOutput:
        u = self.gru.encode_sentences(inputs.words.values, inputs.get_layout().packing)
        frames = self.apply_dropout(tf.tanh(self.frame_dense(inputs.frames)), seed, "encoded")
        video_groups = row_groups = inputs.get_layout().question_groups
        if self.region_count:
            regions = tf.tanh(self.region_dense(inputs.regions))
            regions = self.apply_dropout(regions, seed, "streamed")
            region_keys = self.spatial_attention.project_keys(regions)
            frames = tf.gather(frames, inputs.video_indices)
            row_groups = create_singleton_groups(tf.size(inputs.video_indices))

        def encode_frames(x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
            """Returns h, its keys, and the gated GRU's time-major input for each question."""
            h = self.frame_encoder(x)
            projected_h = self.gated_gru.project_inputs(tf.transpose(h, [1, 0, 2]))
            projected_h = tf.gather(projected_h, row_groups.indices, axis=1)
            return h, self.temporal_attention.project_keys(h), projected_h

        if not self.region_count:  # Then h is independent of u, and is computed once per video.
            h, keys, projected_h = encode_frames(frames)
        attention, betas = {}, []
        for _ in range(_STEP_COUNT):
            if self.region_count:
                queries = tf.tile(u[:, None], [1, self.frame_count, 1])
                attended_regions, attention["regions"] = self.spatial_attention.attend_per_frame(
                    queries, video_groups, regions, region_keys
                )
                h, keys, projected_h = encode_frames(tf.concat([frames, attended_regions], -1))
            betas.append(self.temporal_attention(u, row_groups, h, keys)[1])
            u += self.gated_gru.encode_projections(projected_h, betas[-1])[-1]
        return EncoderOutput(u, attention | {"frames": tf.stack(betas, 1)})


class RStanMql(JoinedModel, RStan):
    config_class = MultiRegionConfig
