"""An 8-bit backbone for an exported checkpoint.

Every scale is fixed beforehand, so no image can change another's boxes. The scales come from drawn
pictures, so nobody's footage is needed, and none is favoured.
"""

from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
from onnxruntime import quantization
from PIL import Image, ImageDraw

from streamproc import SetupError
from streamproc_tracking._detectors.checkpoint import DetectorCheckpoint

_PICTURES = 8


def quantise(checkpoint: DetectorCheckpoint, path: Path) -> None:
    """Rewrite the exported file."""
    model = onnx.load(path)
    # The first layer stays exact: it is cheap, and its errors reach everything after it.
    backbone = [
        node for node in model.graph.node if "/backbone/" in node.name and "/embedder/" not in node.name
    ]
    if not any(node.op_type == "Conv" for node in backbone):
        raise SetupError(f"int8 needs a convolutional backbone, which model {checkpoint.name} lacks")
    kinds = ["Conv", "Add", "Relu", "MaxPool"]
    pictures = _draw_pictures(*(checkpoint.fixed or checkpoint.padded or (256, 320)))
    quantization.quantize_static(
        model,
        path,
        SimpleNamespace(get_next=lambda: next(pictures, None)),
        op_types_to_quantize=kinds,
        nodes_to_quantize=[node.name for node in backbone if node.op_type in kinds],
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QInt8,
        per_channel=True,
        # Without VNNI, sums of full 8-bit products overflow.
        reduce_range=True,
        calibrate_method=quantization.CalibrationMethod.Percentile,
    )


def _draw_pictures(height: int, width: int) -> Iterator[dict[str, Any]]:
    """Heaps of shapes of all sizes, which have much the same edges and contrasts as photographs."""
    rng = np.random.default_rng(0)
    for _ in range(_PICTURES):
        picture = Image.new("RGB", (2 * width, 2 * height), "grey")
        pen = ImageDraw.Draw(picture)
        for _ in range(2000):
            centre = rng.uniform(0, picture.size)
            radii = 6 / rng.uniform(0.001, 1) ** 0.6 * rng.uniform(0.3, 2, 2)
            colour = (rng.uniform(0, 255) + rng.normal(0, 30, 3)).clip(0, 255).astype(int)
            shape = pen.ellipse if rng.random() < 0.5 else pen.rectangle
            shape([*(centre - radii), *(centre + radii)], fill=tuple(colour.tolist()))
        yield {"pixels": np.asarray(picture.reduce(2))[None]}
