"""One model of each family that people bring, as its library builds it but with few and narrow layers."""

import functools

import pytest
import torch
from torch import nn

from bench.zoo import Case

VOCABULARY = 200


def signal(*shape):
    """Draws one input, given a seed."""
    return lambda seed: Case("", nn.Identity, shape).inputs("cpu", torch.float32, seed)[0].contiguous()


def tokens(*shape):
    return lambda seed: Case("", nn.Identity, shape, vocabulary=VOCABULARY).inputs("cpu", torch.int64, seed)[0]


def padding(batch, length):
    return lambda seed: (torch.arange(length) < length - (torch.arange(batch)[:, None] * (seed % 3 + 1))).long()


def vision():
    from torchvision import models

    return models


def _efficientnet(fused):
    net = vision().efficientnet
    first = net.FusedMBConvConfig if fused else net.MBConvConfig
    stages = [first(1, 3, 1, 16, 16, 1), first(4, 3, 2, 16, 24, 2), net.MBConvConfig(4, 5, 2, 24, 32, 2)]
    return net.EfficientNet(stages, dropout=0.2, last_channel=64)


def _regnet():
    net = vision().regnet
    return net.RegNet(net.BlockParams([1, 2], [16, 48], [8, 8], [1.0, 1.0], [2, 2], se_ratio=0.25))


def _resnet(block, **options):
    net = vision().resnet
    return net.ResNet(getattr(net, block), [2, 1, 1, 1], **options)


def _swin(version):
    net = vision().swin_transformer
    parts = {"block": net.SwinTransformerBlockV2, "downsample_layer": net.PatchMergingV2} if version == 2 else {}
    return net.SwinTransformer([4, 4], 32, [2, 2], [2, 4], [4, 4], **parts)


def _vgg():
    model = vision().VGG(vision().vgg.make_layers([16, "M", 32, 32, "M"], batch_norm=True), init_weights=False)
    model.classifier[0], model.classifier[3], model.classifier[6] = (nn.Linear(n, 64) for n in (32 * 49, 64, 64))
    return model


def _alexnet():
    model = vision().AlexNet()
    model.classifier[1], model.classifier[4], model.classifier[6] = (nn.Linear(n, 64) for n in (256 * 36, 64, 64))
    return model


def _deeplab():
    backbone = _resnet("Bottleneck", width_per_group=8, replace_stride_with_dilation=[False, True, True])
    return vision().segmentation.deeplabv3._deeplabv3_resnet(backbone, num_classes=5, aux=True)


def _video_resnet():
    net = vision().video.resnet
    return net.VideoResNet(net.BasicBlock, [net.Conv3DSimple, net.Conv2Plus1D] * 2, [1, 1, 1, 1], net.BasicStem)


def _convnext():
    net = vision().convnext
    return net.ConvNeXt([net.CNBlockConfig(32, 64, 2), net.CNBlockConfig(64, None, 1)])


def hugging_face(name, **config):
    def make():
        import transformers

        kind = getattr(transformers, name)
        return kind(kind.config_class(**config))

    return make


def _detr():
    import transformers

    backbone = transformers.ResNetConfig(
        embedding_size=16, hidden_sizes=[16, 32, 32, 64], depths=[1, 1, 1, 1], out_features=["stage4"]
    )
    return hugging_face("DetrForObjectDetection", backbone_config=backbone, num_queries=10, **_SEQ2SEQ_LAYERS)()


def diffusion(name, **config):
    return lambda: getattr(pytest.importorskip("diffusers"), name)(**config)


_LAYERS = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 128}
_TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 1}
DECODER = _LAYERS | _TOKENS | {"num_key_value_heads": 2}
_SEQ2SEQ_LAYERS = {"d_model": 64} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 4, "ffn_dim": 128}.items()
}
_IMAGE = {"x": signal(2, 3, 64, 64)}
_TEXT = {"input_ids": tokens(2, 12), "attention_mask": padding(2, 12)}
_TWO_TEXTS = _TEXT | {"decoder_input_ids": tokens(2, 5)}

# For each family: what makes the model, and what draws each of forward's arguments.
FAMILIES = {
    "alexnet": (_alexnet, {"x": signal(2, 3, 96, 96)}),
    "convnext": (_convnext, _IMAGE),
    "densenet": (lambda: vision().DenseNet(8, (2, 3), 16), _IMAGE),
    "efficientnet": (functools.partial(_efficientnet, fused=False), _IMAGE),
    "efficientnet_v2": (functools.partial(_efficientnet, fused=True), _IMAGE),
    "googlenet": (lambda: vision().GoogLeNet(init_weights=False), _IMAGE),
    "inception_v3": (lambda: vision().Inception3(aux_logits=False, init_weights=False), {"x": signal(2, 3, 139, 139)}),
    "maxvit": (lambda: vision().MaxVit((64, 64), 16, 4, [16, 32], [1, 1], 8, 0.1), _IMAGE),
    "mnasnet": (lambda: vision().MNASNet(0.35), _IMAGE),
    "mobilenet_v2": (lambda: vision().MobileNetV2(width_mult=0.25), _IMAGE),
    "mobilenet_v3": (lambda: vision().mobilenet_v3_small(width_mult=0.5), _IMAGE),
    "regnet": (_regnet, _IMAGE),
    "resnet": (functools.partial(_resnet, "BasicBlock"), _IMAGE),
    "resnext": (functools.partial(_resnet, "Bottleneck", groups=4, width_per_group=4), _IMAGE),
    "shufflenet_v2": (lambda: vision().ShuffleNetV2([2, 2, 2], [16, 24, 48, 96, 128]), _IMAGE),
    "squeezenet": (lambda: vision().SqueezeNet("1_1"), _IMAGE),
    "swin": (functools.partial(_swin, 1), {"x": signal(2, 3, 56, 72)}),
    "swin_v2": (functools.partial(_swin, 2), {"x": signal(2, 3, 56, 72)}),
    "vgg": (_vgg, _IMAGE),
    "vit": (lambda: vision().VisionTransformer(64, 16, 2, 2, 64, 128), _IMAGE),
    "wide_resnet": (functools.partial(_resnet, "Bottleneck", width_per_group=80), _IMAGE),
    "deeplabv3": (_deeplab, _IMAGE),
    "raft": (
        lambda: vision().optical_flow.raft_small(),
        {"image1": signal(1, 3, 128, 128), "image2": signal(1, 3, 128, 128)},
    ),
    "video_resnet": (_video_resnet, {"x": signal(2, 3, 8, 32, 32)}),
    "bert": (hugging_face("BertModel", **_LAYERS, **_TOKENS), _TEXT),
    "roberta": (hugging_face("RobertaForMaskedLM", **_LAYERS, **_TOKENS), _TEXT),
    "distilbert": (
        hugging_face("DistilBertForSequenceClassification", dim=64, n_layers=2, n_heads=4, hidden_dim=128, **_TOKENS),
        _TEXT,
    ),
    "gpt2": (hugging_face("GPT2LMHeadModel", n_embd=64, n_layer=2, n_head=4, **_TOKENS), _TEXT),
    "llama": (hugging_face("LlamaForCausalLM", **DECODER), _TEXT),
    "mixtral": (hugging_face("MixtralForCausalLM", num_local_experts=4, **DECODER), _TEXT),
    "qwen2": (hugging_face("Qwen2ForCausalLM", **DECODER), _TEXT),
    "qwen3": (hugging_face("Qwen3ForCausalLM", head_dim=16, **DECODER), _TEXT),
    "t5": (
        hugging_face("T5ForConditionalGeneration", d_model=64, d_kv=16, d_ff=128, num_layers=2, num_heads=4, **_TOKENS),
        _TWO_TEXTS,
    ),
    "bart": (hugging_face("BartForConditionalGeneration", **_SEQ2SEQ_LAYERS, **_TOKENS), _TWO_TEXTS),
    "whisper": (
        hugging_face(
            "WhisperForConditionalGeneration",
            max_source_positions=20,
            decoder_start_token_id=0,
            **_SEQ2SEQ_LAYERS,
            **_TOKENS,
        ),
        {"input_features": signal(2, 80, 40), "decoder_input_ids": tokens(2, 5)},
    ),
    "wav2vec2": (
        hugging_face("Wav2Vec2ForCTC", conv_dim=[32] * 7, num_conv_pos_embeddings=16, **_LAYERS),
        {"input_values": lambda seed: signal(2, 1, 4000)(seed)[:, 0], "attention_mask": padding(2, 4000)},
    ),
    "clip": (
        hugging_face(
            "CLIPModel",
            text_config=_LAYERS | _TOKENS,
            vision_config=_LAYERS | {"image_size": 64, "patch_size": 16},
            projection_dim=32,
        ),
        _TEXT | {"pixel_values": signal(2, 3, 64, 64)},
    ),
    # The image is not of the size that the position table is for, so the table is interpolated.
    "dinov2": (hugging_face("Dinov2Model", image_size=56, **_LAYERS), {"pixel_values": signal(2, 3, 70, 84)}),
    "detr": (_detr, {"pixel_values": signal(2, 3, 96, 128)}),
    "stable_diffusion_unet": (
        diffusion(
            "UNet2DConditionModel",
            block_out_channels=(32, 64),
            layers_per_block=1,
            down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
            cross_attention_dim=32,
            norm_num_groups=8,
        ),
        {
            "sample": signal(2, 4, 16, 16),
            "timestep": lambda seed: torch.tensor(10 + seed % 50),
            "encoder_hidden_states": signal(2, 7, 32),
        },
    ),
    "stable_diffusion_vae": (
        diffusion(
            "AutoencoderKL",
            block_out_channels=(16, 32),
            down_block_types=("DownEncoderBlock2D",) * 2,
            up_block_types=("UpDecoderBlock2D",) * 2,
            norm_num_groups=8,
        ),
        {"sample": signal(2, 3, 32, 32)},
    ),
}
