"""The heterogeneous tree-structured memory network and its two ablations."""

import tensorflow as tf

from mql_tf.config.hyperparameters import TreeConfig
from mql_tf.data.batch import Inputs
from mql_tf.layers.lstm import Lstm
from mql_tf.layers.tree_memory import TreeMemory
from mql_tf.models.base import VideoQaModel
from mql_tf.models.outputs import EncoderOutput


class HTreeMN(VideoQaModel):
    """Visual words and visual phrases attend to the frames; the root is classified (Eq. 4)."""

    config_class = TreeConfig
    uses_trees = True
    attention_rows = "nodes"
    heterogeneous = True
    hierarchical = True

    def create_encoder(self) -> None:
        width, word_width, dtype = self.config.width, self.dimensions.word_width, self.dtype_policy
        self.frame_encoder = self.create_bidirectional(Lstm, self.feature_width, "frame_encoder")
        if self.config.word_context:
            self.word_encoder = self.create_bidirectional(Lstm, word_width, "context")
        else:
            self.embedding = self.create_linear(word_width, width, "embedding")
        options = self.heterogeneous, self.hierarchical, self.config.carry
        self.tree = TreeMemory(width, *options, dtype=dtype, name="tree")

    def encode_questions(self, inputs: Inputs, seed: tf.Tensor | None) -> EncoderOutput:
        frames = self.apply_dropout(self.frame_encoder(inputs.frames), seed, "encoded")
        if self.config.word_context:
            words = self.word_encoder.encode_words(inputs.words.values, inputs.get_layout().packing)
        else:
            words = self.embedding(inputs.words.values)
        root_states, weights = self.tree(words, frames, inputs.get_layout().trees)
        return EncoderOutput(root_states, {"frames": weights})


class HTreeMNNoH(HTreeMN):
    """Non-hierarchical ablation: only visual words attend; phrases are sums (Eq. 3, 5–7)."""

    hierarchical = False


class TreeMN(HTreeMNNoH):
    """Homogeneous ablation: every word attends (Eq. 2, 3)."""

    heterogeneous = False
