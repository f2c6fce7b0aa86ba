import numpy as np
import pytest

from streamproc import SetupError
from streamproc_tracking._runner.mot import mot_lines, read_detections

ROWS = [
    "2,-1,10.5,20,30,40,0.9,-1,-1,-1",
    "2,-1,1000,200,35.25,45,0.5,-1,-1,-1",
    "4,-1,-3,22,30,40,0.75,-1,-1,-1",
]
CLEAN = "\n".join(ROWS) + "\n"
FRAMES = [
    [],
    [[10.5, 20, 40.5, 60, 0.9, 0], [1000, 200, 1035.25, 245, 0.5, 0]],
    [],
    [[-3, 22, 27, 62, 0.75, 0]],
]


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "det.txt"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        frames = list(read_detections(path))
        assert all(rows.shape[1:] == (6,) for rows in frames)
        return [rows.tolist() for rows in frames]

    return read


VARIANTS = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "bom": "\ufeff" + CLEAN,
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16-be": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "spaces": CLEAN.replace(",", "   "),
    "comma-space": CLEAN.replace(",", ", "),
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal-commas": CLEAN.replace(",", ";").replace(".", ","),
    "decimal-commas-and-spaces": CLEAN.replace(",", " ").replace(".", ","),
    "quoted": "\n".join('"' + row.replace(",", '","') + '"' for row in ROWS),
    "header": "frame,id,bb_left,bb_top,bb_width,bb_height,conf,x,y,z\n" + CLEAN,
    "named-columns": "conf,height,width,top,left,frame,a,b,c,d,e\n"
    + "".join(",".join([*(row.split(",")[n] for n in (6, 5, 4, 3, 2, 0)), *"notes"]) + "\n" for row in ROWS),
    "numbered-header": "0,1,2,3,4,5,6,7,8,9\n" + CLEAN,
    "title": "Caméra 3, 2026\n\n# made by a detector\n".encode("latin-1") + CLEAN.encode(),
    "blank-rows": CLEAN.replace("\n", "\n\n,,,\n"),
    "trailing-commas": CLEAN.replace("\n", ",\n"),
    "unsorted": "\n".join([ROWS[2], *ROWS[:2]]),
    "savetxt": "\n".join(" ".join(f"{float(x):.18e}" for x in row.split(",")) for row in ROWS),
    **{f"{n}-columns": "\n".join(",".join(row.split(",")[:n]) for row in ROWS) for n in (7, 8, 9)},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_ordinary_form_reads_the_same(read, variant):
    assert read(VARIANTS[variant]) == FRAMES


@pytest.mark.parametrize("content", ["", "\ufeff\r\n", "# none\n", "frame,id,left,top,width,height,score\n"])
def test_a_file_with_no_rows_says_that_it_is_empty(read, content):
    with pytest.raises(SetupError, match=r"det\.txt is empty"):
        read(content)


def test_a_file_with_no_scores_is_sure_of_every_box(read):
    assert read("1,-1,0,0,5,5,-1\n2,-1,0,0,5,5,-1") == [[[0, 0, 5, 5, 1, 0]]] * 2


def test_a_bad_box_is_left_for_its_frame_to_refuse(read):
    first, second = read("1,-1,nan,0,5,5,1\n2,-1,0,0,-5,5,1")
    assert np.isnan(first[0][0])
    assert second == [[0, 0, -5, 5, 1, 0]]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (CLEAN + "5,-1,3,4", "line 4: found 4 columns"),
        (CLEAN + "5,-1,3,5,4,5,30,5,40,5,0,9", "line 4: found 12 columns"),
        (CLEAN + "5,-1,3,top,5,6,0.9", "line 4: top is 'top', not a number"),
        (CLEAN + "5,-1,3,,5,6,0.9", "line 4: top is '', not a number"),
        (CLEAN + "5;-1;1,200;4;5.5;6;0.9", "line 4: .* both"),
        ("0,-1,3,4,5,6,0.9", "line 1: frame is 0, but frames are whole numbers from 1"),
        ("1.5,-1,3,4,5,6,0.9", "line 1: frame is 1.5"),
        ("1800000000,-1,3,4,5,6,0.9", "line 1: frame is 1800000000"),
        ("frame,id,x1,y1,x2,y2,score\n" + CLEAN, "line 1: the header has x2 as column 5"),
        ("id,frame,x,y,width,height,score\n" + CLEAN, "line 1: the header has frame as column 2"),
        ("frame,left,top,width,height,score\n1,2,3\n", "line 2: found 3 columns, and the header has 6"),
        ("frame,left,top,width,height,score\n1,1,200,3,4,5,0.9", "line 2: found 7 columns"),
        ("Dear diary\nnothing happened\n", "has text but no rows"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "not a text file"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(read, content, reason):
    with pytest.raises(SetupError, match=rf"det\.txt.*{reason}"):
        read(content)


def test_a_missing_file_is_refused_before_any_frame_is_asked_for(tmp_path):
    with pytest.raises(SetupError, match=r"cannot read .*nope\.txt: No such file"):
        read_detections(tmp_path / "nope.txt")


def test_tracks_are_written_with_width_and_height():
    track = {"id": 7, "label": "a,b", "score": 0.91234, "box": [1.5, 2, 11.5, 32.126], "velocity": [0, 0]}
    assert mot_lines(3, {"tracks": [track], "ended": [2]}) == "3,7,1.50,2.00,10.00,30.13,0.912,-1,-1,-1\n"
    assert mot_lines(4, {"tracks": [], "ended": []}) == ""
