"""Writes the outputs of the checkpoints' reference implementation, as the tests' expected values.

python tests/references/make_pretrained.py      # In an environment with torch and transformers
"""

import pathlib

import numpy as np

OUTPUTS = pathlib.Path(__file__).with_name("pretrained.npz")
TEXTS = ["a photo of dog.", "Two MEN, playing  ping-pong!", "café " * 80, "who rides the horse"]
QUESTIONS = [
    "What colors are in the picture?",
    "is it a café?",
    "which country's flag does this look like",
]
CHOICES = ["red", "a red ball", "ping-pong"]
STATE_QUESTION = "What color is the frisbee?"  # The last word has three wordpieces.
ANSWER_TOKENS = ["red", "green", "blue"]


def create_test_images(size=224):
    """Returns two synthetic images (stripes and a disc), `[2, size, size, 3]`."""
    y, x = np.mgrid[:size, :size]
    stripes = np.stack([x, (3 * y) % 256, (x * y) % 256], -1)
    disc = (np.hypot(x - 90, y - 130) < 60)[..., None] * np.array([220, 30, 10]) + 20
    return np.stack([stripes, disc]).astype(np.uint8)


def run_blip():
    """Returns greedy answers about the disc, and the choices' log-likelihoods on both images."""
    import torch
    from transformers import BlipForQuestionAnswering, BlipProcessor

    name = "Salesforce/blip-vqa-base"
    model, processor = (
        BlipForQuestionAnswering.from_pretrained(name),
        BlipProcessor.from_pretrained(name),
    )
    pixels = processor(images=list(create_test_images(384)), return_tensors="pt").pixel_values
    patches = model.vision_model(pixels)[0].flatten(0, 1)[None]
    answers, log_likelihoods = [], np.zeros((len(QUESTIONS), len(CHOICES)))
    for row, question in zip(log_likelihoods, QUESTIONS, strict=True):
        ids = processor(text=question, return_tensors="pt").input_ids
        answer_ids = model.generate(ids, pixels[1:], max_new_tokens=20)[0]
        answers.append(processor.decode(answer_ids, skip_special_tokens=True))
        states = model.text_encoder(ids, encoder_hidden_states=patches)[0]
        for index, choice in enumerate(CHOICES):
            ids = processor(text=choice, return_tensors="pt").input_ids
            ids[0, 0] = model.decoder_start_token_id
            logits = model.text_decoder(ids, encoder_hidden_states=states).logits[0, :-1]
            row[index] = -torch.nn.functional.cross_entropy(logits, ids[0, 1:], reduction="sum")
    outputs = {"blip_answers": answers, "blip_log_likelihoods": log_likelihoods}
    return outputs | compute_blip_states(model, processor, patches[:, 577:])


def compute_blip_states(model, processor, disc_patches):
    """Returns `STATE_QUESTION`'s states and first-token logits, on the disc and on a zero patch."""
    import torch

    ids = processor(text=STATE_QUESTION, return_tensors="pt").input_ids
    start_ids = torch.tensor([[model.decoder_start_token_id]])
    token_ids = processor.tokenizer.convert_tokens_to_ids(ANSWER_TOKENS)
    wordpiece_states, logits = [], []
    for patches in (disc_patches, torch.zeros(1, 1, 768)):
        states = model.text_encoder(ids, encoder_hidden_states=patches)[0]
        wordpiece_states.append(states[0].half())
        outputs = model.text_decoder(start_ids, encoder_hidden_states=states)
        logits.append(outputs.logits[0, 0, token_ids])
    return {"blip_states": np.stack(wordpiece_states, 1), "blip_logits": np.stack(logits)}


def main():
    import torch
    from transformers import AutoModel, AutoTokenizer

    torch.set_grad_enabled(False)
    name = "google/siglip-base-patch16-224"
    siglip, tokenizer = AutoModel.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    pixels = torch.tensor(create_test_images()).permute(0, 3, 1, 2) / 127.5 - 1
    ids = tokenizer(TEXTS, padding="max_length", truncation=True, return_tensors="pt").input_ids
    name = "sentence-transformers/all-MiniLM-L6-v2"
    bert, tokenizer = AutoModel.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    sentences = [bert(**tokenizer(text, return_tensors="pt"))[0][0].mean(0) for text in TEXTS]
    np.savez(
        OUTPUTS,
        images=siglip.vision_model(pixels).pooler_output,
        texts=siglip.text_model(ids).pooler_output,
        sentences=torch.nn.functional.normalize(torch.stack(sentences)),
        **run_blip(),
    )


if __name__ == "__main__":
    main()
