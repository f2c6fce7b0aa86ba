"""A live source's timestamps and bursts, on a clock of the test's own."""

from types import SimpleNamespace

import numpy as np
import pytest

from streamproc.media._input.camera_clock import MAX_HOLD_SECONDS, CameraClock

#: A minute of pictures, at 25 a second.
FILMED = np.arange(1500) / 25


class Track:
    fps, context = 25, SimpleNamespace(has_b_frames=False)

    def timestamp(self, packet):
        return packet.seconds

    def set_timestamp(self, packet, seconds):
        packet.seconds = seconds


def run(timestamps, arrivals, hold=0):
    """The corrected timestamps, and the times at which the packets are due."""
    clock = CameraClock(Track(), arrivals[0], hold, check_rate=True)
    packets = [SimpleNamespace(seconds=each) for each in timestamps]
    due = [clock.schedule(*each) for each in zip(packets, arrivals, strict=True)]
    return np.array([packet.seconds for packet in packets]), np.array(due)


def in_segments(seconds, filmed=FILMED):
    return (filmed // seconds + 1) * seconds


@pytest.mark.parametrize("leap", [0.7, 5, 13 * 3600, -0.7, -300])
@pytest.mark.parametrize("at", [0.04, 12, 12.04, 30.5])
def test_a_leap_on_unbroken_video_is_taken_out(leap, at):
    times, _ = run(FILMED + leap * (at <= FILMED), FILMED)
    assert times == pytest.approx(FILMED)


@pytest.mark.parametrize("leap", [5, 13 * 3600, -5])
@pytest.mark.parametrize("at", [12, 15])
@pytest.mark.parametrize("segment", [2, 6])
def test_so_is_one_in_a_playlist(leap, at, segment):
    times, _ = run(FILMED + leap * (at <= FILMED), in_segments(segment), MAX_HOLD_SECONDS)
    assert times == pytest.approx(FILMED)


@pytest.mark.parametrize("leap", [0, 13 * 3600, -300])
def test_time_goes_on_through_an_outage_whatever_the_timestamps_do(leap):
    filmed = np.delete(FILMED, slice(250, 400))
    times, _ = run(filmed + leap * (filmed > 10), filmed)
    assert times == pytest.approx(filmed)


def test_pictures_that_a_relay_drops_for_a_slow_link_leave_their_gap():
    filmed = np.delete(FILMED[:500], slice(200, 250))
    times, _ = run(filmed, np.where(filmed < 10, filmed * 1.25, filmed))
    assert times == pytest.approx(filmed)


@pytest.mark.parametrize("missing", [slice(300, 450), slice(320, 370)], ids=["a segment", "inside one"])
def test_so_do_those_that_a_playlist_lacks(missing):
    filmed = np.delete(FILMED, missing)
    times, _ = run(filmed, in_segments(6, filmed), MAX_HOLD_SECONDS)
    assert times == pytest.approx(filmed)


def test_a_camera_may_lower_its_frame_rate():
    filmed = np.concatenate([FILMED[:250], np.arange(10, 30, 2), FILMED[750:]])
    times, due = run(filmed, filmed)
    assert times == pytest.approx(filmed) and due == pytest.approx(filmed)


@pytest.mark.parametrize("speed", [0, 0.5, 1.2, 2])
def test_timestamps_that_run_at_the_wrong_speed_are_corrected_and_delay_nothing(speed):
    arrivals = FILMED * 2
    times, due = run(arrivals * speed, arrivals)
    assert np.diff(times[400:]) == pytest.approx(0.08, rel=0.02)
    assert (due - arrivals).max() < 0.17


def test_a_stall_changes_no_time_and_its_burst_is_spread_until_the_delay_has_worn_off():
    arrivals = np.where((FILMED > 20) & (FILMED < 24), 24, FILMED)
    times, due = run(FILMED, arrivals)
    assert times == pytest.approx(FILMED)
    assert np.diff(due).min() == pytest.approx(0.04 / 1.2)
    assert due[1200:] == pytest.approx(arrivals[1200:])


@pytest.mark.parametrize("segment", [1, 6, 10])
def test_segments_are_played_evenly_from_the_three_that_come_first(segment):
    filmed = np.arange(25 * 600) / 25
    arrivals = np.maximum(in_segments(segment, filmed), 3 * segment)
    _, due = run(filmed, arrivals, MAX_HOLD_SECONDS)
    assert np.diff(due).min() == pytest.approx(0.04 / 1.2)
    assert (due - arrivals)[-1000:].max() < segment


@pytest.mark.parametrize(("reconnected_at", "due"), [(2, 7), (60, 60)])
def test_a_new_connection_follows_what_is_still_held_of_the_old_one(reconnected_at, due):
    old = CameraClock(Track(), 0, MAX_HOLD_SECONDS, check_rate=False)
    assert [old.schedule(SimpleNamespace(seconds=each), 0) for each in FILMED[:151]][-1] == pytest.approx(5)
    new = CameraClock(Track(), reconnected_at, 0, False, old.delay(reconnected_at))
    assert new.schedule(SimpleNamespace(seconds=0), reconnected_at) == pytest.approx(due)
