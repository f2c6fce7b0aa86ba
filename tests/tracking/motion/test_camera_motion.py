import numpy as np
import pytest
from scipy import ndimage

from streamproc_tracking._motion.camera_motion import estimate
from streamproc_tracking._motion.thumbnails import grey
from streamproc_tracking._tracker import Tracker
from tests.tracking.tracker.scenes import all_ids, box, run

WIDTH, HEIGHT = 640, 360
CORNERS = np.array([[0, 0, WIDTH, WIDTH], [0, HEIGHT, 0, HEIGHT], [1, 1, 1, 1]])


def texture(seed):
    rng = np.random.default_rng(seed)
    layers = sum(ndimage.uniform_filter(rng.normal(size=(800, 1200)), size) * size for size in (5, 15, 45))
    return (128 + 25 * layers).clip(0, 255)


@pytest.fixture(scope="module")
def world():
    return texture(0)


def view(world, x=0, y=0, zoom=1.0, degrees=0.0):
    """What the camera sees after this motion, and the motion as a warp."""
    cos, sin = zoom * np.cos(np.radians(degrees)), zoom * np.sin(np.radians(degrees))
    warp = np.array([[cos, -sin, x], [sin, cos, y]])
    back = np.linalg.inv(np.vstack([warp, [0, 0, 1]]))
    offset = back[1::-1, 2] + (220, 280)
    seen = ndimage.affine_transform(world, back[1::-1, 1::-1], offset, (HEIGHT, WIDTH), order=1)
    return seen.astype(np.uint8)[..., None].repeat(3, 2), warp


def measure(before, after):
    return estimate(grey(before), grey(after), (WIDTH, HEIGHT))


@pytest.mark.parametrize(
    "motion", [{}, {"x": 3, "y": -2}, {"x": -150, "y": 60}, {"zoom": 1.04, "x": -12}, {"degrees": 2, "y": -9}]
)
def test_a_pan_zoom_or_roll_is_found_to_two_pixels(world, motion):
    after, warp = view(world, **motion)
    assert measure(view(world)[0], after) @ CORNERS == pytest.approx(warp @ CORNERS, abs=2)


def test_a_large_moving_object_is_not_the_camera(world):
    before, after = view(world)[0], view(world)[0]
    before[80:280, 100:330] = after[80:280, 130:360] = view(texture(1))[0][:200, :230]
    assert measure(before, after) @ CORNERS == pytest.approx(CORNERS[:2], abs=1)


def test_images_that_do_not_tell_give_the_identity(world):
    image, blank = view(world)[0], np.full((HEIGHT, WIDTH, 3), 90, np.uint8)
    pairs = [(blank, blank), (image, view(texture(1))[0]), (image, image[:, :300]), (image[:1, :1],) * 2]
    for before, after in pairs:
        assert measure(before, after).tolist() == np.eye(2, 3).tolist()


def test_the_warp_keeps_ids_through_jolts_that_would_lose_them(world):
    pans = [0, 0, 0, 90, 90, -20, -20, 70, 70, 70]
    frames = [[box(x + pan) for x in (150, 260, 370)] for pan in pans]
    images = [view(world, pan)[0] for pan in pans]
    tracker = Tracker()
    for n, rows in enumerate(frames):
        warp = measure(images[n - 1], images[n]) if n else None
        tracks = tracker.predict(n / 30, warp) if n == 5 else tracker.update(np.array(rows), n / 30, warp)
        assert tracks.ids.tolist() == [1, 2, 3]
        assert tracks.boxes == pytest.approx(np.array(rows)[:, :4], abs=3)
    assert len(all_ids(run(frames))) > 3
