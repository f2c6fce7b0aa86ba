"""supervision's LineZone on ByteTrack, which has moved from supervision to `trackers`.

It reads the lines, the frame rate and each frame's boxes as JSON, and prints each variant's counts.
"""

import json
import sys

import numpy as np
import supervision as sv
from trackers import ByteTrackTracker

FEET = {"triggering_anchors": [sv.Position.BOTTOM_CENTER]}
VARIANTS = {
    "LineZone": {},
    "LineZone, by the feet": FEET,
    "the same, 3 frames to confirm": FEET | {"minimum_crossing_threshold": 3},
}


def count(lines, fps, frames, options):
    tracker = ByteTrackTracker(frame_rate=fps)
    zones = [sv.LineZone(sv.Point(*start), sv.Point(*end), **options) for start, end in lines]
    for frame in frames:
        rows = np.reshape(frame, (-1, 6))
        tracks = tracker.update(
            sv.Detections(rows[:, :4], confidence=rows[:, 4], class_id=rows[:, 5].astype(int))
        )
        for zone in zones:
            zone.trigger(tracks[tracks.tracker_id >= 0])
    return [(zone.in_count, zone.out_count) for zone in zones]


if __name__ == "__main__":
    given = json.load(sys.stdin)
    print(json.dumps({name: count(*given, options) for name, options in VARIANTS.items()}))
