"""Image files that hold several pictures."""

import io

import numpy as np
import pytest
from PIL import Image, TiffImagePlugin

from streamproc.media import packets, video
from tests.media.cameras import web
from tests.media.clips import image_file, number_in, numbers, picture

ANIMATIONS = ["PNG", "WEBP", "GIF", "AVIF"]


def stack(kind, shown=range(5), **options):
    later = [Image.fromarray(picture(number)) for number in shown[1:]]
    return image_file(picture(shown[0]), kind, save_all=True, append_images=later, **options)


def times(frames):
    return [frame["time"] for frame in frames]


@pytest.mark.parametrize("read", [video, packets])
@pytest.mark.parametrize("name", ["a.tif", "a.TIFF", "a.lsm"])
def test_a_tiff_stack_gives_each_page_at_the_users_rate(tmp_path, read, name):
    (tmp_path / name).write_bytes(stack("TIFF"))
    source = read(tmp_path / name, fps=4)
    assert (source.mode, source.length, source.fps) == ("lossless", 5, 4)
    frames = list(source)
    assert (numbers(frames), times(frames)) == ([0, 1, 2, 3, 4], [0, 0.25, 0.5, 0.75, 1])


@pytest.mark.parametrize("kind", ANIMATIONS)
def test_an_animation_keeps_its_own_delays(tmp_path, kind):
    (path := tmp_path / f"a.{kind.lower()}").write_bytes(stack(kind, duration=[100, 40, 500, 60, 100]))
    source = packets(path, fps=7)
    assert source.length == 5
    frames = list(source)
    assert numbers(frames) == [0, 1, 2, 3, 4]
    assert times(frames) == pytest.approx([0, 0.1, 0.14, 0.64, 0.7])


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "GIF"])
def test_an_animation_without_delays_plays_as_in_a_browser_or_at_the_users_rate(tmp_path, kind):
    (path := tmp_path / f"a.{kind.lower()}").write_bytes(stack(kind, duration=0))
    assert np.diff(times(video(path))) == pytest.approx(0.1)
    assert np.diff(times(video(path, fps=4))) == pytest.approx(0.25)


@pytest.mark.parametrize("kind", ["TIFF", *ANIMATIONS])
def test_in_a_folder_the_pictures_take_the_files_place(tmp_path, caplog, kind):
    (tmp_path / "1.gif").write_bytes(image_file(picture(0), "GIF"))
    (tmp_path / f"2.{kind.lower()}").write_bytes(stack(kind, [1, 2, 3], duration=200))
    (tmp_path / "3.jpg").write_bytes(image_file(picture(4)))
    source = video(tmp_path, fps=5)
    assert source.length == 5
    frames = list(source)
    assert numbers(frames) == [0, 1, 2, 3, 4] and not caplog.text
    assert times(frames) == pytest.approx([0, 0.2, 0.4, 0.6, 0.8])


@pytest.mark.parametrize("framing", ["length", "chunks"])
@pytest.mark.parametrize("kind", ["TIFF", *ANIMATIONS])
def test_at_a_url_it_is_a_recording(camera, kind, framing):
    # Noise makes the file larger than FFmpeg's buffer, within which it can always seek.
    rows = 640 if kind == "AVIF" else 160
    noise = np.random.default_rng(0).integers(0, 256, (5, rows, 160, 1), np.uint8).repeat(3, 3)
    later = [Image.fromarray(np.vstack([picture(number), noise[number]])) for number in range(1, 5)]
    data = image_file(
        np.vstack([picture(0), noise[0]]), kind, save_all=True, append_images=later, duration=100
    )
    source = video(f"http://{camera(web(lambda _: data, framing)).address}/snapshot", fps=5)
    assert (source.mode, numbers(source)) == ("lossless", [0, 1, 2, 3, 4])


def test_a_file_url_is_read_as_its_path(tmp_path):
    (path := tmp_path / "a stack.tif").write_bytes(stack("TIFF"))
    assert numbers(video(path.as_uri())) == [0, 1, 2, 3, 4]


def test_pictures_that_stand_for_others_are_no_frames(tmp_path):
    with TiffImagePlugin.AppendingTiffWriter(tmp_path / "1.tif", new=True) as file:
        for number, kind in (0, 0), (30, 1), (1, 2), (31, 1):
            Image.fromarray(picture(number)).save(file, "TIFF", tiffinfo={254: kind})
            file.newFrame()
    (tmp_path / "2.png").write_bytes(stack("PNG", [32, 2, 3], default_image=True))
    (tmp_path / "3.jpg").write_bytes(stack("MPO", [4, 33]))
    assert numbers(video(tmp_path)) == [0, 1, 2, 3, 4]


def test_pages_are_turned_upright_and_may_have_sixteen_bits(tmp_path):
    pages = [Image.fromarray(np.rot90(picture(number)[..., 0]).astype(np.uint16) << 8) for number in range(3)]
    pages[0].save(tmp_path / "a.tif", save_all=True, append_images=pages[1:], tiffinfo={274: 6})
    shown = [frame["image"] for frame in video(tmp_path / "a.tif", quality=None)]
    np.testing.assert_array_equal([each[..., 0] for each in shown], [picture(n)[..., 0] for n in range(3)])


def test_the_caps_apply_to_a_stack(tmp_path):
    (tmp_path / "a.tif").write_bytes(stack("TIFF"))
    frames = list(video(tmp_path / "a.tif", fps=10, max_fps=5, max_side=80))
    assert [Image.open(io.BytesIO(frame["image"])).size for frame in frames] == [(80, 48)] * 3


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("kind", ["TIFF", "PNG", "GIF"])
def test_a_cut_off_stack_gives_what_it_has_and_says_so(tmp_path, caplog, kind):
    whole = stack(kind, range(20))
    (path := tmp_path / f"a.{kind.lower()}").write_bytes(whole[: len(whole) * 5 // 8])
    seen = [number_in(frame["image"]) for frame in video(path)]
    assert 8 < len(seen) < 14 and seen == list(range(len(seen)))
    assert caplog.text.count("is cut off or damaged") == 1
