"""Click and follow with SAM 2. A click on any frame starts an object, and each frame gives their masks.

A frame is `{"image": jpeg}`, with `"click": [x, y]` to start an object or `"forget": id` to end one.

Run it here:  python examples/segment.py VIDEO X Y
Or serve it:  streamproc serve segment=examples/segment.py:Segment --set segment.side=512
"""

import os

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import sys
from dataclasses import dataclass, field

import numpy as np
import torch
from torch.nn.functional import interpolate
from transformers import Sam2VideoConfig, Sam2VideoInferenceSession, Sam2VideoModel

import streamproc
from streamproc.media import read_image, video

MAX_OBJECTS = 8
MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


@dataclass
class Scene:
    frames: int = 0  # counted here, since the model wants no gaps where live mode has dropped frames
    clicks: int = 0
    # By object and frame, what the model remembers. An object's first frame is that of its click.
    memories: dict[int, dict[int, dict[str, torch.Tensor]]] = field(default_factory=dict)


def load(name: str, side: int) -> Sam2VideoModel:
    """The model, for pictures that are scaled to `side` pixels each way. It was trained on 1024."""
    if side < 128 or side % 32:
        raise streamproc.SetupError(f"side must be a multiple of 32 from 128 up, not {side}")
    config = Sam2VideoConfig.from_pretrained(name)
    config.image_size = config.prompt_encoder_config.image_size = side
    config.vision_config.backbone_feature_sizes = [[side // stride] * 2 for stride in (4, 8, 16)]
    config.memory_attention_rope_feat_sizes = [side // 16] * 2
    return Sam2VideoModel.from_pretrained(name, config=config)


def to_runs(mask: np.ndarray) -> list[int]:
    """The lengths of the runs outside and inside the mask in turn, row after row."""
    changes = np.flatnonzero(np.diff(mask.ravel(), prepend=False))
    return np.diff(changes, prepend=0, append=mask.size).tolist()


def from_runs(runs: list[int], size: list[int]) -> np.ndarray:
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(size[::-1])


class Segment(streamproc.Handler):
    max_streams = 16

    def __init__(self, device: str, model: str = "facebook/sam2.1-hiera-tiny", side: int = 1024) -> None:
        self.model, self.device, self.side = load(model, side).to(device), device, side
        # Every memory has the same position encoding, so no state needs to keep it.
        blank = torch.zeros(1, self.model.hidden_dim, side // 16, side // 16), torch.zeros(1, 1, side, side)
        _, positions = self.model.memory_encoder(*(each.to(device) for each in blank))
        self.positions = positions.flatten(2).permute(2, 0, 1)

    def open(self) -> Scene:
        return Scene()

    def decode(self, data: dict) -> dict:
        if not isinstance(data, dict) or not isinstance(data.get("image"), bytes):
            raise streamproc.BadFrame('a frame is {"image": the bytes of an image file}')
        image = torch.tensor(read_image(data["image"])).permute(2, 0, 1)
        size = [image.shape[2], image.shape[1]]
        match data.get("click"), data.get("forget"):
            case [int(x) | float(x), int(y) | float(y)], int() | None if (
                0 <= x < size[0] and 0 <= y < size[1]
            ):
                click = torch.tensor([[[[x / size[0], y / size[1]]]]]) * self.side
            case None, int() | None:
                click = None
            case _:
                raise streamproc.BadFrame("a click is [x, y] within the picture, and `forget` an object's ID")
        pixels = interpolate(image[None] / 255, (self.side, self.side), mode="bilinear", antialias=True)
        return {"pixels": (pixels - MEAN) / STD, "size": size, "click": click, "forget": data.get("forget")}

    async def process(self, stream: streamproc.Stream, frame: dict) -> dict:
        scene, masks = stream.state, []
        memories = {id: each for id, each in scene.memories.items() if id != frame["forget"]}
        if frame["click"] is not None:
            if len(memories) == MAX_OBJECTS:
                raise streamproc.BadFrame(f"a stream follows up to {MAX_OBJECTS} objects: forget one first")
            scene.clicks += 1
            memories[scene.clicks] = {}
        if memories:
            features = await self.encode(frame["pixels"])
            masks, memories = await self.follow((frame, scene.frames, features, memories))
        scene.frames, scene.memories = scene.frames + 1, memories
        objects = [{"id": id, "runs": to_runs(mask)} for id, mask in zip(memories, masks, strict=True)]
        return {"size": frame["size"], "objects": objects}

    @streamproc.batched(max_size=4)
    def encode(self, images: list[torch.Tensor]) -> list[dict]:
        output = self.model.get_image_features(torch.cat(images).to(self.device))
        levels = {"vision_feats": output.fpn_hidden_states, "vision_pos_embeds": output.fpn_position_encoding}
        return [
            {name: [level[:, row : row + 1] for level in each] for name, each in levels.items()}
            for row in range(len(images))
        ]

    @streamproc.batched(max_size=1)  # transformers runs the rest of the model for one object at a time
    def follow(self, items: list[tuple]) -> list[tuple]:
        """The masks and the new memories. The session lasts for one frame, since it would keep everything."""
        ((frame, now, features, memories),) = items
        session = Sam2VideoInferenceSession(
            inference_device=self.device, inference_state_device=self.device, dtype=torch.float32
        )
        session.cache.cache_vision_features(now, features)
        for id, memory in memories.items():
            index = session.obj_id_to_idx(id)
            for at, kept in memory.items():
                session.store_output(
                    index, at, None, kept | {"maskmem_pos_enc": self.positions}, at == min(memory)
                )
            if not memory:
                inside = torch.ones(1, 1, 1, dtype=torch.int32)
                session.add_point_inputs(index, now, {"point_coords": frame["click"], "point_labels": inside})
                session.obj_with_new_inputs.append(id)
        logits = self.model(session, now, frame["pixels"]).pred_masks
        masks = interpolate(logits, frame["size"][::-1], mode="bilinear")[:, 0] > 0
        updated = {}
        for index, (id, memory) in enumerate(memories.items()):
            names = "maskmem_features", "object_pointer"
            new = {name: session.get_output(index, now, name, not memory).clone() for name in names}
            updated[id] = self.still_needed(memory | {now: new}, now + 1)
        return [(masks.cpu().numpy(), updated)]

    def still_needed(self, memory: dict[int, dict], now: int) -> dict[int, dict]:
        """The model reads the click's frame, the last 6 frames' features and the last 15 frames' pointers."""
        config, kept = self.model.config, {}
        for at, each in memory.items():
            if at == min(memory) or now - at < config.num_maskmem:
                kept[at] = each
            elif now - at < config.max_object_pointers_in_encoder:
                kept[at] = {"object_pointer": each["object_pointer"]}
        return kept


if __name__ == "__main__":
    from PIL import Image

    path, x, y = sys.argv[1:]
    frames = (each | ({} if n else {"click": [int(x), int(y)]}) for n, each in enumerate(video(path)))
    with streamproc.local(Segment) as client, client.session("segment") as session:
        for outcome in session.outcomes(frames):
            if outcome.error:
                raise outcome.error
            picture = read_image(outcome.frame["image"]).copy()
            for each in outcome.result["objects"]:
                mask = from_runs(each["runs"], outcome.result["size"])
                picture[mask] = picture[mask] // 2 + (127, 0, 127)
            Image.fromarray(picture).save(name := f"segment-{outcome.seq:05}.jpg")
            print(name)
