"""A tracking result as arrays."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, slots=True)
class TrackArrays:
    """One frame's tracks. Row i of each array belongs to `ids[i]`."""

    ids: NDArray[np.int64]
    #: N x 4: x1, y1, x2, y2, in pixels.
    boxes: NDArray[np.float64]
    scores: NDArray[np.float64]
    labels: NDArray[np.str_]
    #: N x 2, in pixels per second.
    velocities: NDArray[np.float64]
    #: The IDs that ended with this frame.
    ended: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.ids)


def to_arrays(result: Mapping[str, Any]) -> TrackArrays:
    """Turn one result of the `tracking` handler into arrays. With no tracks they have no rows."""
    tracks = result["tracks"]
    return TrackArrays(
        ids=np.array([track["id"] for track in tracks], np.int64),
        boxes=np.array([track["box"] for track in tracks], np.float64).reshape(-1, 4),
        scores=np.array([track["score"] for track in tracks], np.float64),
        labels=np.array([str(track["label"]) for track in tracks], np.str_),
        velocities=np.array([track["velocity"] for track in tracks], np.float64).reshape(-1, 2),
        ended=np.array(result["ended"], np.int64),
    )
