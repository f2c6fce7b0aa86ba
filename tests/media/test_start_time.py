"""When a recording began, by its own metadata."""

import time
from datetime import UTC, datetime

import pytest
from PIL import ExifTags, Image

from streamproc.media import packets, video
from tests.media.clips import image_file, picture, write

MORNING = datetime(2024, 3, 15, 9, 30, tzinfo=UTC).timestamp()


@pytest.fixture(autouse=True)
def two_hours_east(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "EET-2")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("suffix", "tags", "expected"),
    [
        ("mp4", {"creation_time": "2024-03-15T09:30:00Z"}, MORNING),
        ("mkv", {"creation_time": "2024-03-15T09:30:00.25Z"}, MORNING + 0.25),
        ("avi", {"date": "2024-03-15 11:30:00"}, MORNING),
        ("flv", {"creationdate": "Fri Mar 15 11:30:00 2024"}, MORNING),
        (
            "mov",
            {
                "creation_time": "2025-01-01T12:00:00Z",
                "com.apple.quicktime.creationdate": "2024-03-15T04:30:00-0500",
            },
            MORNING,
        ),
        ("mov", {"creation_time": "2024-03-15T09:30:00Z", "com.android.version": "14"}, MORNING - 0.2),
        ("mp4", {}, None),
        ("mp4", {"date": "2024-03-15"}, None),
        ("avi", {"date": "at 9:30"}, None),
        ("avi", {"date": "1904-01-01T00:00:00Z"}, None),
        ("mp4", {"creation_time": "1970-01-01T00:07:12Z"}, None),
        ("mkv", {"creation_time": "2001-01-01T00:00:00Z"}, None),
    ],
)
def test_a_video_starts_when_its_tags_say(tmp_path, suffix, tags, expected):
    def tag(stream):
        stream.container.metadata.update(tags)
        if suffix == "mov":
            stream.container.container_options["movflags"] = "use_metadata_tags"

    path = write(tmp_path / f"a.{suffix}", images=[picture(0)] * 5, prepare=tag)
    assert video(path).start_time == packets(path).start_time == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(
    ("taken", "zone", "expected"),
    [
        ("2024:03:15 11:30:00", "   :  ", MORNING),
        ("2024:03:15 10:30:00", "+01:00", MORNING),
        ("0000:00:00 00:00:00", "", None),
    ],
)
def test_a_folder_starts_when_its_first_photograph_was_taken(tmp_path, taken, zone, expected):
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.DateTimeOriginal: taken, ExifTags.Base.OffsetTimeOriginal: zone}
    (tmp_path / "1.jpg").write_bytes(image_file(picture(0), exif=exif))
    (tmp_path / "2.jpg").write_bytes(image_file(picture(1)))
    assert video(tmp_path).start_time == expected
    assert video(tmp_path / "2.jpg").start_time is None
