"""Answers questions with BLIP-VQA in transformers, and prints a JSON line. `blip.py` calls it.

It requires torch and transformers, and not mql-tf. Its input is an .npz file of decoded frames,
`[videos, frames, 384, 384, 3]`, and their questions, `[videos, questions]`.
"""

import argparse
import json
import statistics
import time

import numpy as np
import torch
from transformers import BlipForQuestionAnswering, BlipProcessor

CHECKPOINT = "Salesforce/blip-vqa-base"
MAX_ANSWER_TOKENS = 20


@torch.inference_mode()
def answer_questions(model, processor, images, questions):
    """Encodes the frames once and the questions as a batch. `generate` takes only one image."""
    inputs = processor(images=list(images), text=questions, padding=True, return_tensors="pt")
    patches = model.vision_model(pixel_values=inputs.pixel_values)[0].flatten(0, 1)
    states = model.text_encoder(
        input_ids=inputs.input_ids,
        attention_mask=inputs.attention_mask,
        encoder_hidden_states=patches[None],  # Its keys and values are broadcast.
    )[0]
    ids = model.text_decoder.generate(
        input_ids=torch.full((len(questions), 1), model.decoder_start_token_id),
        eos_token_id=model.config.text_config.sep_token_id,
        pad_token_id=model.config.text_config.pad_token_id,
        encoder_hidden_states=states,
        encoder_attention_mask=inputs.attention_mask,
        max_new_tokens=MAX_ANSWER_TOKENS,
    )
    return processor.batch_decode(ids, skip_special_tokens=True)


@torch.inference_mode()
def answer_question(model, processor, images, question):
    if len(images) > 1:
        return answer_questions(model, processor, images, [question])[0]
    inputs = processor(images=images[0], text=question, return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=MAX_ANSWER_TOKENS)
    return processor.decode(ids[0], skip_special_tokens=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("inputs")
    parser.add_argument("--batched", action="store_true")
    args = parser.parse_args()
    arrays, answers, durations = np.load(args.inputs), [], []
    network = (
        BlipForQuestionAnswering.from_pretrained(CHECKPOINT),
        BlipProcessor.from_pretrained(CHECKPOINT),
    )
    answer_questions(*network, arrays["images"][0], arrays["questions"][0].tolist())  # Warm-up.
    for images, questions in zip(arrays["images"], arrays["questions"].tolist(), strict=True):
        start_time = time.perf_counter()
        if args.batched:
            answers += answer_questions(*network, images, questions)
        else:
            answers += [answer_question(*network, images, question) for question in questions]
        durations.append(time.perf_counter() - start_time)
    print(json.dumps({"seconds": statistics.median(durations), "answers": answers}))


if __name__ == "__main__":
    main()
