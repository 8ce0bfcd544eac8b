"""Feature extraction settings."""

import dataclasses

from mql_tf.config import limits
from mql_tf.config.fields import define_field, validate_fields
from mql_tf.errors import MqlError

BACKBONES = {
    "vgg16": "mql_tf.pretrained.vgg16:Vgg16",
    "siglip": "mql_tf.pretrained.siglip:Siglip",
    "blip": "mql_tf.pretrained.blip_backbone:BlipBackbone",
}
DEFAULT_FRAME_COUNT, DEFAULT_BLIP_FRAME_COUNT = 16, 4
ANSWER_FORM_COUNT = 2  # BLIP-VQA scores an answer and its present participle.


@dataclasses.dataclass(frozen=True)
class FeatureConfig:
    frames: int = define_field(
        0,
        f"Number of evenly spaced frames per video. Default: {DEFAULT_FRAME_COUNT}, or "
        f"{DEFAULT_BLIP_FRAME_COUNT} for blip.",
        0,
        limits.MAX_FRAMES_PER_VIDEO,
    )
    regions: int = define_field(
        0,
        "Number of regions per frame, including the full frame. The MQL paper uses 20.",
        0,
        limits.MAX_REGIONS_PER_FRAME,
    )
    region_method: str = define_field(
        "pool",
        "Pool each box from the last feature map, or run the backbone on each crop.",
        choices=("pool", "crop"),
    )
    backbone: str = define_field("vgg16", "Pretrained image encoder.", choices=tuple(BACKBONES))

    def __post_init__(self) -> None:
        validate_fields(self)
        is_blip = self.backbone == "blip"
        if not self.frames:
            frame_count = DEFAULT_BLIP_FRAME_COUNT if is_blip else DEFAULT_FRAME_COUNT
            object.__setattr__(self, "frames", frame_count)
        if is_blip and self.frames > (limit := limits.MAX_BLIP_FRAMES_PER_VIDEO):
            raise MqlError(f"--frames must be at most {limit} for blip, not {self.frames}.")
