"""Counts the people who cross a line, by handing tracks to `supervision`.

pip install supervision
python examples/line_crossing.py street.mp4 --line 400 0 400 576
"""

import argparse

import supervision as sv

import streamproc
from streamproc.media import video
from streamproc_tracking import to_arrays


def count_crossings(results, x1, y1, x2, y2):
    """How many tracks crossed the line each way."""
    # Feet decide, and must stay across for three frames, so that a wobble on the line does not count.
    line = sv.LineZone(
        sv.Point(x1, y1),
        sv.Point(x2, y2),
        triggering_anchors=[sv.Position.BOTTOM_CENTER],
        minimum_crossing_threshold=3,
    )
    for result in results:
        tracks = to_arrays(result)
        detections = sv.Detections(
            xyxy=tracks.boxes,
            confidence=tracks.scores,
            tracker_id=tracks.ids,
            data={"class_name": tracks.labels},
        )
        line.trigger(detections)
    return line.in_count, line.out_count


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("source")
    parser.add_argument("--line", nargs=4, type=int, required=True, metavar=("X1", "Y1", "X2", "Y2"))
    args = parser.parse_args()

    with (
        streamproc.local("tracking") as client,
        client.session("tracking", "street", options={"classes": ["person"]}) as session,
    ):
        came, went = count_crossings(session.map(video(args.source)), *args.line)
    print(f"{came} in, {went} out")
