"""The models that models.py trains, with random weights and a random batch."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

TIMM = {"vit": "vit_base_patch16_224", "convnext": "convnext_tiny", "swin": "swin_tiny_patch4_window7_224"}
LANGUAGE = ("gpt2", "llama", "bert")
ALL = ("resnet50", "efficientnet_b0", "mobilenet_v3_large", "gpt2", "vit", "convnext", "unet", "llama", "bert", "swin")


@dataclass
class Task:
    model: nn.Module
    inputs: Tensor
    labels: Tensor
    forward: Callable[[Callable[..., Tensor], Tensor, Tensor], tuple[Tensor, Tensor]]  # gives the loss and the logits


class UNet(nn.Module):
    """The classic segmentation network. It stays in NCHW, as most users leave it."""

    def __init__(self, widths: tuple[int, ...] = (64, 128, 256, 512), classes: int = 16) -> None:
        super().__init__()
        rising = list(itertools.pairwise(reversed(widths)))
        self.down = nn.ModuleList(self.block(a, b) for a, b in itertools.pairwise((3, *widths)))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(a, b, 2, stride=2) for a, b in rising)
        self.up = nn.ModuleList(self.block(2 * b, b) for _, b in rising)
        self.head = nn.Conv2d(widths[0], classes, 1)

    @staticmethod
    def block(inputs: int, outputs: int) -> nn.Module:
        layers: list[nn.Module] = []
        for width in (inputs, outputs):
            layers += [nn.Conv2d(width, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
        return nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for down in self.down:
            x = down(F.max_pool2d(x, 2) if skips else x)
            skips.append(x)
        for grow, up, skip in zip(self.grow, self.up, reversed(skips[:-1]), strict=True):
            x = up(torch.cat([skip, grow(x)], 1))
        return self.head(x)


def classify(model: Callable[..., Tensor], images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    logits = model(images)
    return F.cross_entropy(logits, labels), logits


def predict(model: Callable[..., Tensor], tokens: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    output = model(tokens, labels=labels)
    return output["loss"], output["logits"]


def language_model(name: str) -> nn.Module:
    import transformers as hf

    if name == "gpt2":
        return hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=6, use_cache=False))
    if name == "bert":
        return hf.BertForMaskedLM(hf.BertConfig(num_hidden_layers=6, use_cache=False))
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16, "num_key_value_heads": 4}
    return hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=6, use_cache=False, **sizes))


def image_model(name: str) -> nn.Module:
    if name in TIMM:
        import timm

        return timm.create_model(TIMM[name])
    import torchvision

    return torchvision.models.get_model(name)


def build(name: str, batch: int, device: str = "cuda") -> Task:
    """`name` is one of ALL, or any torchvision classifier. Sequences and segmentation use a quarter of `batch`."""
    with torch.device(device):
        if name in LANGUAGE:
            model = language_model(name)
            tokens = torch.randint(model.config.vocab_size, (batch // 4, 512))
            return Task(model, tokens, tokens, predict)
        if name == "unet":
            return Task(
                UNet(), torch.randn(batch // 4, 3, 256, 256), torch.randint(16, (batch // 4, 256, 256)), classify
            )
    model = image_model(name).to(device, memory_format=torch.channels_last)
    images = torch.randn(batch, 3, 224, 224, device=device).contiguous(memory_format=torch.channels_last)
    return Task(model, images, torch.randint(1000, (batch,), device=device), classify)


def turn_dropout_off(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.Dropout) or type(module).__name__ == "StochasticDepth":
            module.p = 0.0
        elif hasattr(module, "drop_prob"):
            module.drop_prob = 0.0
