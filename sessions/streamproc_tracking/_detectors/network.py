"""A transformers detector as one torch module, from 8-bit pixels to scored boxes."""

import re
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from streamproc import SetupError
from streamproc_tracking._detectors.checkpoint import DetectorCheckpoint

_RESNET_DEPTHS = {
    "resnet18": [2, 2, 2, 2],
    "resnet34": [3, 4, 6, 3],
    "resnet50": [3, 4, 6, 3],
    "resnet101": [3, 4, 23, 3],
}


class DetectorNetwork(nn.Module):
    """B x H x W x 3 pixels in; B x queries x 6 out: corners as fractions of the image, score, class."""

    mean: Tensor
    std: Tensor

    def __init__(self, checkpoint: DetectorCheckpoint) -> None:
        super().__init__()
        self.model = load_model(checkpoint)
        _fold_batch_norms(self.model)
        if checkpoint.kind == "detr":
            _drop_masks(self.model.model)
        self.softmax, self.padded = checkpoint.softmax, checkpoint.padded
        self.register_buffer("mean", torch.tensor(checkpoint.mean).view(1, 3, 1, 1))
        self.register_buffer("std", torch.tensor(checkpoint.std).view(1, 3, 1, 1))
        self.eval().requires_grad_(False)

    def forward(self, pixels: Tensor) -> Tensor:
        values = (pixels.permute(0, 3, 1, 2).to(self.mean.dtype) - self.mean) / self.std
        height, width = values.shape[2:]
        if self.padded:
            values = nn.functional.pad(values, (0, self.padded[1] - width, 0, self.padded[0] - height))
        output = self.model(pixel_values=values)
        logits, boxes = output.logits.float(), output.pred_boxes.float()
        if self.padded:
            # The model was trained to give fractions of the padded image.
            across, down = (
                boxes[..., 0::2] * self.padded[1] / width,
                boxes[..., 1::2] * self.padded[0] / height,
            )
            boxes = torch.stack([across, down], -1).flatten(-2)
        # One class per box: a second label for the same object would start a second track.
        scores, classes = (logits.softmax(-1)[..., :-1] if self.softmax else logits.sigmoid()).max(-1)
        centres, halves = boxes[..., :2], boxes[..., 2:] / 2
        return torch.cat(
            [centres - halves, centres + halves, scores[..., None], classes[..., None].float()], -1
        )


def load_model(checkpoint: DetectorCheckpoint) -> Any:
    """The checkpoint as transformers' own model. Code that comes with a checkpoint is never run."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
        model_class = transformers.MODEL_FOR_OBJECT_DETECTION_MAPPING.get(type(config), None)
        if model_class is None:
            raise SetupError(f"model {checkpoint.name} is a '{checkpoint.kind}', not an object detector")
        source: Path | None = checkpoint.folder
        weights = None
        if (resnet := _own_resnet(config)) and (checkpoint.folder / "model.safetensors").exists():
            from safetensors.torch import load_file

            config.backbone_config = resnet
            stored = load_file(checkpoint.folder / "model.safetensors")
            source, weights = None, {_own_resnet_name(key): value for key, value in stored.items()}
        model, report = model_class.from_pretrained(
            source, config=config, state_dict=weights, dtype=torch.float32, output_loading_info=True
        )
    except SetupError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise SetupError(f"cannot load model {checkpoint.name}: {type(error).__name__}: {reason}") from error
    # transformers would fill these in at random, and the detector would quietly see nothing.
    if missing := sorted(key for key in report["missing_keys"] if "num_batches_tracked" not in key):
        raise SetupError(f"model {checkpoint.name} lacks {len(missing)} of its weights, such as {missing[0]}")
    return model.eval()


def _own_resnet(config: Any) -> Any:
    """A timm ResNet backbone as transformers' own ResNet, so that timm and torchvision are not needed."""
    timm: Any = getattr(config, "backbone_config", None)
    name = getattr(timm, "backbone", None)
    if name not in _RESNET_DEPTHS or getattr(config, "dilation", False):
        return None
    basic = name in ("resnet18", "resnet34")
    return transformers.ResNetConfig(
        depths=_RESNET_DEPTHS[name],
        layer_type="basic" if basic else "bottleneck",
        hidden_sizes=[width * (1 if basic else 4) for width in (64, 128, 256, 512)],
        out_indices=[index % 5 for index in timm.out_indices],
    )


def _own_resnet_name(key: str) -> str:
    found = re.fullmatch(
        r"(.*backbone.*\.model\.)(?:layer(\d)\.(\d+)\.)?(conv|bn|downsample\.)(\d)(\..*)", key
    )
    if not found:
        return key
    prefix, stage, block, part, number, suffix = found.groups()
    if stage is None:
        place = "embedder.embedder"
    else:
        inner = "shortcut" if part == "downsample." else f"layer.{int(number) - 1}"
        place = f"encoder.stages.{int(stage) - 1}.layers.{block}.{inner}"
    convolution = part == "conv" or part + number == "downsample.0"
    return f"{prefix}{place}.{'convolution' if convolution else 'normalization'}{suffix}"


def _drop_masks(detr: Any) -> None:
    """Take away DETR's attention masks, which are all ones because no image is padded to another's size.

    transformers drops such masks itself, but has to wait for the device to read them. It cannot do that
    while a graph is captured, so the graph would hold slower kernels than those that were warmed up.
    """
    for part, mask in (detr.encoder, "attention_mask"), (detr.decoder, "encoder_attention_mask"):
        part.register_forward_pre_hook(
            lambda _, args, named, mask=mask: (args, named | {mask: None}), with_kwargs=True
        )


@torch.no_grad()
def _fold_batch_norms(model: nn.Module) -> None:
    """Merge batch norms into convolutions: it is faster, and half precision cannot hold their variances."""
    for layer in list(model.modules()):
        conv, norm = getattr(layer, "convolution", None), getattr(layer, "normalization", None)
        if isinstance(conv, nn.Conv2d) and norm is not None and hasattr(norm, "running_var"):
            scale = norm.weight * (norm.running_var + getattr(norm, "eps", 1e-5)).rsqrt()
            offset = norm.running_mean if conv.bias is None else norm.running_mean - conv.bias
            conv.weight = nn.Parameter(conv.weight * scale.view(-1, 1, 1, 1))
            conv.bias = nn.Parameter(norm.bias - offset * scale)
            layer.normalization = nn.Identity()
