"""The `blip` backbone: SigLIP's frame features, with the patches that BLIP-VQA attends to."""

from mql_tf.pretrained import assets
from mql_tf.pretrained.blip import BlipVision
from mql_tf.pretrained.siglip import Siglip


class BlipBackbone(Siglip):
    patch_encoder = BlipVision

    @staticmethod
    def fetch_weights() -> object:
        return assets.fetch_siglip(), assets.fetch_blip()
