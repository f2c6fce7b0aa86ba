"""A live stream that takes a click: the handler follows the colour that was clicked.

Live mode drops stale images, but never a frame sent with `keep=True`.
"""

import numpy as np

import streamproc


class FollowColour(streamproc.Handler):
    async def process(self, stream: streamproc.Stream, frame: dict) -> list[int] | None:
        image = frame["image"]
        if "click" in frame:
            x, y = frame["click"]
            stream.state = image[y, x].copy()
        return None if stream.state is None else await self.find((image, stream.state))

    @streamproc.batched(key=lambda item: item[0].shape)
    def find(self, items: list[tuple[np.ndarray, np.ndarray]]) -> list[list[int]]:
        images, colours = (np.stack(part).astype(np.int16) for part in zip(*items, strict=True))
        distances = np.abs(images - colours[:, None, None]).sum(axis=-1)
        return [np.argwhere(each == each.min()).mean(axis=0)[::-1].astype(int).tolist() for each in distances]


def camera_image(step: int) -> np.ndarray:
    image = np.zeros((120, 320, 3), np.uint8)
    image[20:31, step : step + 11] = (255, 0, 0)
    image[80:91, 300 - step : 311 - step] = (0, 0, 255)
    return image


if __name__ == "__main__":
    with streamproc.local(FollowColour) as client, client.session("follow", mode="live") as session:
        for step in range(200):
            if step == 50:  # the click travels with the image that the user saw
                session.send({"image": camera_image(step), "click": [55, 25]}, keep=True)
            else:
                session.send({"image": camera_image(step)})
        session.end()
        results = list(session.results())
    print(f"{len(results)} of 200 frames were used; the red square ends at {results[-1]}")
