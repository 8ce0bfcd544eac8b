"""Benchmarks SigLIP's image tower in Hugging Face transformers and prints a JSON line.

    python benchmarks/siglip_baseline.py --videos DIR --steps 5 --frames 16

It requires torch, transformers and av, and not mql-tf. It is the baseline of `extraction.py`: it
samples the same frames of the same files, decodes in parallel and batches across videos.
"""

import argparse
import itertools
import json
import os
import pathlib
import resource
import time
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import torch
from transformers import SiglipVisionModel

CHECKPOINT = "google/siglip-base-patch16-224"
IMAGE_FORMAT = {"width": 224, "height": 224, "format": "rgb24", "interpolation": "BILINEAR"}


def read_frames(path, sample_count):
    """Returns the middle frames of `sample_count` equal segments, as uint8 `[224, 224, 3]`."""
    with av.open(path) as video:
        frame_count = sum(packet.size > 0 for packet in video.demux(video=0))
    indices = (2 * np.arange(sample_count) + 1) * frame_count // (2 * sample_count)
    with av.open(path) as video:
        frames = enumerate(itertools.islice(video.decode(video=0), indices[-1] + 1))
        images = {i: frame.to_ndarray(**IMAGE_FORMAT) for i, frame in frames if i in indices}
    return [images[index] for index in indices]


@torch.inference_mode()
def encode_images(model, images):
    pixels = torch.from_numpy(np.stack(images)).to(model.device).permute(0, 3, 1, 2)
    return model(pixel_values=(pixels / 127.5 - 1).to(model.dtype)).pooler_output.half().cpu()


def measure_throughput(args):
    """Returns frames per second over `args.steps` videos, after a warm-up on one other video."""
    model = SiglipVisionModel.from_pretrained(
        args.checkpoint,
        attn_implementation=args.attention,
        dtype={"fp32": torch.float32, "bf16": torch.bfloat16}[args.precision],
    ).to(args.device)
    if args.compile:
        model = torch.compile(model, dynamic=False, options={"freezing": True})
    warm_up_path, *paths = sorted(args.videos.iterdir())[: args.steps + 1]
    frame_count = len(paths) * args.frames
    for batch_size in {min(args.batch_size, frame_count), frame_count % args.batch_size} - {0}:
        encode_images(model, read_frames(warm_up_path, batch_size))
    start_time = time.perf_counter()
    with ThreadPoolExecutor(os.process_cpu_count()) as pool:
        videos = pool.map(read_frames, paths, itertools.repeat(args.frames))
        images = itertools.chain.from_iterable(videos)
        batches = itertools.batched(images, args.batch_size, strict=False)
        features = torch.cat([encode_images(model, batch) for batch in batches])
    return len(features) / (time.perf_counter() - start_time)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--videos", type=pathlib.Path, required=True)
    parser.add_argument("--steps", type=int, default=5, help="number of videos to time")
    parser.add_argument("--frames", type=int, default=16)
    parser.add_argument("--checkpoint", default=CHECKPOINT, help="model name or directory")
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="fp32")
    parser.add_argument("--attention", choices=("sdpa", "eager"), default="sdpa")
    parser.add_argument("--batch_size", type=int, default=16)
    parser.add_argument("--compile", action="store_true", help="use torch.compile, with freezing")
    parser.add_argument("--device", default="cpu")
    per_second = measure_throughput(parser.parse_args())
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    print(json.dumps({"per_second": per_second, "peak_mb": peak_mb}))


if __name__ == "__main__":
    main()
