"""The script that people write first: OpenCV, YOLOX in ONNX Runtime and BoT-SORT, all on one thread.

    python script.py CLIP MODEL RESULTS [STRIDE]

It writes MOTChallenge rows to RESULTS, and prints its frames and CPU seconds, less start-up, as JSON. With a
stride, the frames between are decoded but not converted, and repeat the last boxes.
"""

import itertools
import json
import os
import sys
import time

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import cv2
import numpy as np
import onnxruntime
from supervision import Detections
from trackers import BoTSORTTracker

SIDE = 416
CELLS = np.array([(x, y, step) for step in (8, 16, 32) for y, x in np.ndindex(SIDE // step, SIDE // step)])


def load(model):
    cv2.setNumThreads(1)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def people(session, image):
    scale = SIDE / max(image.shape)
    small = cv2.resize(image, (int(image.shape[1] * scale), int(image.shape[0] * scale)))
    canvas = np.full((1, 3, SIDE, SIDE), 114, np.float32)
    canvas[0, :, : small.shape[0], : small.shape[1]] = small.transpose(2, 0, 1)
    table = session.run(None, {session.get_inputs()[0].name: canvas})[0][0]
    scores = table[:, 4] * table[:, 5]
    table, cells, scores = table[scores >= 0.1], CELLS[scores >= 0.1], scores[scores >= 0.1]
    sizes = np.exp(table[:, 2:4]) * cells[:, 2:] / scale
    corners = (table[:, :2] + cells[:, :2]) * cells[:, 2:] / scale - sizes / 2
    kept = np.array(cv2.dnn.NMSBoxes(np.c_[corners, sizes].tolist(), scores.tolist(), 0.1, 0.45), int)
    boxes = np.c_[corners, corners + sizes][kept]
    return Detections(xyxy=boxes, confidence=scores[kept], class_id=np.zeros(len(kept), int))


def main(clip, model, results, stride="1"):
    session, stride = load(model), int(stride)
    people(session, np.zeros((SIDE, SIDE, 3), np.uint8))
    began = time.process_time()
    capture = cv2.VideoCapture(clip, cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])
    tracker = BoTSORTTracker(frame_rate=capture.get(cv2.CAP_PROP_FPS) / stride, enable_cmc=False)
    frames = []
    for index in itertools.count():
        if not capture.grab():
            break
        if index % stride == 0:
            tracks = tracker.update(people(session, capture.retrieve()[1]))
        frames.append(tracks)
    print(json.dumps({"frames": len(frames), "seconds": time.process_time() - began}))
    with open(results, "w") as file:
        for number, tracks in enumerate(frames, 1):
            for id, (x1, y1, x2, y2) in zip(tracks.tracker_id, tracks.xyxy, strict=True):
                if id >= 0:
                    print(number, id, x1, y1, x2 - x1, y2 - y1, 1, -1, -1, -1, sep=",", file=file)


if __name__ == "__main__":
    main(*sys.argv[1:])
