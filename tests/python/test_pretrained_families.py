"""The families whose pretrained weights can be had, at full size. They download about 4 GB, so none runs by default.

CUPOLA_MODEL_FAMILIES chooses them, as "all", "pretrained", or their names here.
"""

import os

import pytest
import torch

import cupola
from cupola.accuracy import assert_matches

TEXTS = ["Cats sleep for most of the day, and hunt at dusk.", "Rates rose in May."]


def text(source, decoder=False):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = dict(tokenizer(TEXTS, padding=True, return_tensors="pt"))
    return batch | ({"decoder_input_ids": batch["input_ids"][:, :4]} if decoder else {})


def two_texts(source):
    return text(source, decoder=True)


def photographs(_):
    import skimage.data

    pictures = [
        torch.from_numpy(pixels).permute(2, 0, 1)[None] / 127.5 - 1
        for pixels in (skimage.data.chelsea(), skimage.data.coffee())
    ]
    return {
        "pixel_values": torch.cat([torch.nn.functional.interpolate(each, (224, 224), mode="area") for each in pictures])
    }


def chirps(_):
    seconds = torch.arange(8000) / 16000
    return {
        "input_values": torch.stack([torch.sin(pitch * seconds**2) for pitch in (3000, 9000)])
        + 0.1 * torch.randn(2, 8000)
    }


def spectrogram(source):
    import transformers

    extractor = transformers.AutoFeatureExtractor.from_pretrained(source)
    features = extractor(chirps(source)["input_values"][0].numpy(), sampling_rate=16000, return_tensors="pt")
    return {"input_features": features["input_features"], "decoder_input_ids": torch.tensor([[50258, 50259, 50359]])}


# For each: its class in transformers, its name at Hugging Face, and what makes forward's arguments.
PRETRAINED = {
    "pretrained_bert": ("BertForMaskedLM", "google-bert/bert-base-uncased", text),
    "pretrained_roberta": ("RobertaForMaskedLM", "FacebookAI/roberta-base", text),
    "pretrained_distilbert": (
        "DistilBertForSequenceClassification",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        text,
    ),
    "pretrained_gpt2": ("GPT2LMHeadModel", "distilbert/distilgpt2", text),
    "pretrained_llama": ("LlamaForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct", text),
    "pretrained_t5": ("T5ForConditionalGeneration", "google-t5/t5-small", two_texts),
    "pretrained_bart": ("BartForConditionalGeneration", "facebook/bart-base", two_texts),
    "pretrained_whisper": ("WhisperForConditionalGeneration", "openai/whisper-tiny", spectrogram),
    "pretrained_wav2vec2": ("Wav2Vec2ForCTC", "facebook/wav2vec2-base-960h", chirps),
    "pretrained_vit": ("ViTForImageClassification", "google/vit-base-patch16-224", photographs),
    "pretrained_dinov2": ("Dinov2Model", "facebook/dinov2-small", photographs),
    "pretrained_detr": ("DetrForObjectDetection", "facebook/detr-resnet-50", photographs),
}


def chosen():
    names = os.environ.get("CUPOLA_MODEL_FAMILIES", "").split(",")
    return [family for family in PRETRAINED if {"all", "pretrained", family} & set(names)]


@pytest.mark.slow
@pytest.mark.parametrize("family", chosen())
def test_a_pretrained_model_compiles_whole(family, device):
    import transformers

    if os.environ.get("CUPOLA_TEST_MODELS"):
        pytest.skip("needs Hugging Face")
    kind, source, make_arguments = PRETRAINED[family]
    model = getattr(transformers, kind).from_pretrained(source, dtype=torch.float32).to(device)
    arguments = {name: tensor.to(device) for name, tensor in make_arguments(source).items()}
    examples = {name: torch.ones_like(tensor) for name, tensor in arguments.items()}
    assert_matches(
        cupola.compile(model, kwarg_inputs=examples, require_full_compilation=True, check=False), model, **arguments
    )
