"""Finding a transformers checkpoint, and reading how it wants its images, without loading torch."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from streamproc import SetupError, _hub

_DEFAULT_SIDE = 480
# These models have a "no object" class and take a softmax; the others score each class with a sigmoid.
_SOFTMAX = {"detr", "table-transformer", "yolos"}
# Unless preprocessor_config.json says otherwise, these take 640 by 640 pixels that are not normalised.
_LIKE_RT_DETR = {"d_fine", "deimv2", "rt_detr", "rt_detr_v2"}
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")


@dataclass(frozen=True)
class DetectorCheckpoint:
    """A checkpoint's folder and the preprocessing that goes with it."""

    name: str
    #: The `side` setting, if there was one.
    side: int | None
    folder: Path
    kind: str
    labels: list[str]
    #: An 8-bit value becomes (value - mean) / std.
    mean: tuple[float, ...]
    std: tuple[float, ...]
    bicubic: bool
    #: Images are stretched to this height and width. If it is None, they keep their shape.
    fixed: tuple[int, int] | None
    #: Images are scaled to fit this height and width. If it is None, `edges` limits them.
    within: tuple[int, int] | None
    #: The most that an image's shorter and longer edge may be.
    edges: tuple[int, int]
    #: Scaled images are padded to this height and width, at the bottom and the right.
    padded: tuple[int, int] | None

    @property
    def softmax(self) -> bool:
        return self.kind in _SOFTMAX

    @property
    def min_score(self) -> float:
        # A softmax head gives many false boxes high scores. A sigmoid head's weak boxes bridge occlusions.
        return 0.9 if self.softmax else 0.1

    def input_size(self, height: int, width: int) -> tuple[int, int]:
        """The height and width at which the model sees an image. It depends on that image alone."""
        if self.fixed:
            return self.fixed
        if self.within:
            if min(self.within[0] - height, self.within[1] - width) in (0, 1):
                return height, width  # The picture was scaled already, and perhaps rounded down.
            scale = min(self.within[0] / height, self.within[1] / width)
            least = 1 if self.padded else 32
            return max(least, int(height * scale)), max(least, int(width * scale))
        short, long = sorted((height, width))
        step = 16 if self.kind == "yolos" else 1  # YOLOS takes whole patches.
        spare = self.edges[0] - short, self.edges[1] - long
        # A picture that was scaled already stays as it is, though rounding has changed its shape a little.
        if min(spare) >= 0 and (spare[0] < step or spare[1] <= step) and not (short % step or long % step):
            return height, width
        side = min(self.edges[0], self.edges[1] * short / long)
        short, long = round(side), int(side * long / short)
        short, long = max(32, short - short % step), max(32, long - long % step)
        return (short, long) if height <= width else (long, short)


def find(name: str, side: int | None = None) -> DetectorCheckpoint:
    """Read the checkpoint in a folder, or of that hub name, which is downloaded if it is not in the cache."""
    if os.path.isfile(name):
        raise SetupError(f"model {name} is a file, but not an .onnx one; give a checkpoint as its folder")
    folder = _hub.model_folder(name, _hub.WEIGHTS, ["preprocessor_config.json", "processor_config.json"])
    if not (folder / "config.json").is_file() or not any(any(folder.glob(each)) for each in _WEIGHTS):
        raise SetupError(f"model {name} is not a transformers checkpoint: it lacks config.json or weights")
    try:
        return _read(name, folder.resolve(), side)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise SetupError(f"cannot read the configuration of model {name}: {error!r}") from None


def _read(name: str, folder: Path, side: int | None) -> DetectorCheckpoint:
    def load(file: str) -> Any:
        return json.loads((folder / file).read_bytes()) if (folder / file).exists() else {}

    config = load("config.json")
    given = load("preprocessor_config.json") or load("processor_config.json").get("image_processor", {})
    given = {key: value for key, value in given.items() if value is not None}
    kind = config["model_type"]
    like_rt_detr = kind in _LIKE_RT_DETR

    mean, std = [0.0] * 3, [1.0] * 3
    if given.get("do_normalize", not like_rt_detr):
        mean, std = (
            given.get("image_mean", [0.485, 0.456, 0.406]),
            given.get("image_std", [0.229, 0.224, 0.225]),
        )
    scale = given.get("rescale_factor", 1 / 255) if given.get("do_rescale", True) else 1.0

    size = given.get("size", {"height": 640, "width": 640} if like_rt_detr else 800)
    if isinstance(size, int):
        size = {"shortest_edge": size, "longest_edge": given.get("max_size", 1333)}
    pad = given.get("pad_size") if given.get("do_pad", not like_rt_detr) else None
    square = (side, side) if side else None
    fixed = within = padded = None
    if size.get("height"):
        edges = fixed = square or (size["height"], size["width"])
    elif size.get("max_height") or pad:
        # transformers' fine-tuning script saves such sizes. The model was trained with the padding.
        canvas = (pad["height"], pad["width"]) if pad else (size["max_height"], size["max_width"])
        edges = within = square or (size.get("max_height") or canvas[0], size.get("max_width") or canvas[1])
        if pad or like_rt_detr:
            padded = square or canvas
    elif size.get("shortest_edge") and not like_rt_detr:
        shortest = size["shortest_edge"]
        short = side or min(shortest, _DEFAULT_SIDE)
        edges = (short, round(short * (size.get("longest_edge") or 2 * shortest) / shortest))
    else:
        raise SetupError(f"model {name} has the image size {size}; give it a height and a width instead")

    names = {int(index): str(label) for index, label in config.get("id2label", {}).items()}
    return DetectorCheckpoint(
        name=name,
        side=side,
        folder=folder,
        kind=kind,
        labels=[names.get(index, str(index)) for index in range(max(names, default=-1) + 1)],
        mean=tuple(value / scale for value in mean),
        std=tuple(value / scale for value in std),
        bicubic=given.get("resample") == 3,
        fixed=fixed,
        within=within,
        edges=edges,
        padded=padded,
    )
