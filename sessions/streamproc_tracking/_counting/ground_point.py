"""Where an object stands, judged from all of its boxes so far.

An object that moves takes both edges of its box along. A box that is too tall, or that ends where an obstacle
hides the legs, has moved one edge only. So when a box's size is not the track's usual size, the object is
placed by the edge that went where it was expected, and by the usual size.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

#: A height or a width that differs from the usual one by more than this fraction is odd.
_ODD_HEIGHT, _ODD_WIDTH = 0.12, 0.35
#: An object that comes nearer or goes away changes its width as its height, to within this share of the
#: change. Its size may then change by this further fraction a second.
_SAME_SHAPE, _SCALING_RATE = 0.5, 0.5
#: Time constants in seconds: for the usual size as it grows and as it shrinks, the point and its velocity.
_GROW_SECONDS, _SHRINK_SECONDS, _POINT_SECONDS, _VELOCITY_SECONDS = 0.15, 2.0, 0.05, 0.4
#: A box stands for the time since the one before, up to this. Between detections a bad box is carried along
#: for a fifth of a second, so nothing that lasts for less than this is believed.
_ONE_BOX_SECONDS = 0.25
#: Larger boxes replace the usual size after half as long as that size has lasted, counted up to this.
_MAX_SUPPORT_SECONDS = 6.0
#: An odd size becomes the usual one once the object is this many sizes from where it first had it, or once
#: its boxes have also had the usual shape for this many seconds.
_LARGER_TRAVEL, _SMALLER_TRAVEL, _SCALED_SECONDS = 1.0, 2.0, 0.75
#: People walk along counters. So travel across the picture counts only this much towards a smaller size,
#: while that size stays what it was after its first moments.
_ACROSS, _ONSET_SECONDS = 0.2, 0.5
#: A whole box that is further than this from where it was expected, in sizes, is ignored at first.
_JUMP = 0.3


@dataclass
class _AxisEstimate:
    """The ground point's coordinate on one axis, and the box's usual size along that axis."""

    #: By the last box alone, and smoothed.
    last: float
    smooth: float
    size: float
    velocity: float = 0.0
    #: For how many seconds boxes have had the usual size.
    support: float = 0.0
    #: Of a run of odd boxes: its first size and ground point, and its seconds in all and in the usual shape.
    odd_size: float = 0.0
    odd_origin: tuple[float, float] = (0.0, 0.0)
    odd_seconds: float = 0.0
    scaled_seconds: float = 0.0

    def learn(self, size: float, seconds: float, quickly: bool) -> None:
        """Count a box of the usual size, which shrinks slowly because boxes are often cut short."""
        slowness = _GROW_SECONDS if quickly or size > self.size else _SHRINK_SECONDS
        self.size += (size - self.size) * _gain(seconds, slowness)
        weight = min(seconds, _ONE_BOX_SECONDS)
        self.support = min(self.support + weight, _MAX_SUPPORT_SECONDS)
        # Legs that show now and then add up to a larger size. One whole box refutes a smaller one.
        self.odd_seconds = max(self.odd_seconds - weight / 2, 0.0) if self.odd_size > self.size else 0.0

    def outvoted_by(self, size: float, seconds: float, scaled: bool, ground: "GroundPoint") -> bool:
        """Count an odd box, and say whether such boxes are now the better guess at the object's size."""
        if not self.odd_seconds or (size > self.size) != (self.odd_size > self.size):
            self.odd_size, self.odd_origin = size, (ground.x.last, ground.y.last)
            self.odd_seconds = self.scaled_seconds = 0.0
        weight = min(seconds, _ONE_BOX_SECONDS)
        self.odd_seconds += weight
        self.scaled_seconds = max(self.scaled_seconds + (weight if scaled else -weight / 2), 0.0)
        if min(self.support, self.odd_seconds) <= _ONE_BOX_SECONDS:
            return self.odd_seconds > self.support + 1e-6
        across, down = ground.x.last - self.odd_origin[0], ground.y.last - self.odd_origin[1]
        if size > self.size:
            lasted = self.odd_seconds > self.support / 2 or self.scaled_seconds > _ONE_BOX_SECONDS
            return lasted or math.hypot(across, down) > _LARGER_TRAVEL * ground.scale
        # Time alone never shows that an object is smaller: it may stand behind a counter for an hour.
        if self.odd_seconds < _ONSET_SECONDS:
            self.odd_size = size
        steady = abs(size - self.odd_size) < _ODD_HEIGHT * size
        travel = math.hypot(across * (_ACROSS if steady else 1), down)
        return self.scaled_seconds > _SCALED_SECONDS or travel > _SMALLER_TRAVEL * ground.scale


@dataclass
class GroundPoint:
    """The bottom centre of the whole object, of which a box may show too little or too much."""

    x: _AxisEstimate
    y: _AxisEstimate
    #: The track's age at its first and its last box.
    first_age: float
    age: float
    #: How many boxes have moved the point, and the seconds since the last that did.
    boxes: int = 1
    elapsed: float = 0.0
    #: Whether the last box corrected the object's size, which moves the point and not the object.
    revised: bool = False

    @classmethod
    def start(cls, box: list[float], age: float) -> Self:
        x1, y1, x2, y2 = box
        x, width, height = (x1 + x2) / 2, max(x2 - x1, 1e-9), max(y2 - y1, 1e-9)
        return cls(_AxisEstimate(x, x, width), _AxisEstimate(y2, y2, height), age, age)

    @property
    def scale(self) -> float:
        return math.sqrt(self.x.size * self.y.size)

    @property
    def disputed(self) -> bool:
        """Whether its first boxes disagree about its size, and it is too early to say which are right."""
        return any(axis.odd_seconds and axis.support <= _ONE_BOX_SECONDS for axis in (self.x, self.y))

    def see(self, box: list[float], age: float) -> None:
        """Take the track's latest box, which it got at this age."""
        step, self.revised = age - self.age, False
        if step < 1e-6:
            return
        self.age = age
        self.elapsed += step
        seconds = self.elapsed
        if self.boxes == 1:
            self.x.support = self.y.support = min(seconds, _ONE_BOX_SECONDS)
        x1, y1, x2, y2 = box
        wider, taller = (x2 - x1) / self.x.size, (y2 - y1) / self.y.size
        scaled = abs(wider - taller) < _SAME_SHAPE * abs(taller - 1)
        x = self._measure(self.x, x1, x2, 0.5, _ODD_WIDTH, step, scaled)
        y = self._measure(self.y, y1, y2, 1.0, _ODD_HEIGHT, step, scaled)
        expected = [axis.last + axis.velocity * seconds for axis in (self.x, self.y)]
        jumped = self.boxes > 2 and math.dist((x, y), expected) > _JUMP * self.scale
        if jumped and seconds < _ONE_BOX_SECONDS and not self.revised:
            return
        self.elapsed, self.boxes = 0.0, self.boxes + 1
        # A young track's velocity is its mean so far.
        gain = max(_gain(seconds, _VELOCITY_SECONDS), seconds / (age - self.first_age))
        for axis, point in (self.x, x), (self.y, y):
            axis.velocity += ((point - axis.last) / seconds - axis.velocity) * gain
            axis.smooth += axis.velocity * seconds
            axis.smooth += (point - axis.smooth) * _gain(seconds, _POINT_SECONDS)
            axis.last = point

    def snapshot(self) -> dict[str, Any]:
        return vars(self) | {"x": dict(vars(self.x)), "y": dict(vars(self.y))}

    @classmethod
    def restore(cls, saved: dict[str, Any]) -> Self:
        point = cls(**saved)
        point.x, point.y = _AxisEstimate(**saved["x"]), _AxisEstimate(**saved["y"])
        return point

    def _measure(
        self,
        axis: _AxisEstimate,
        low: float,
        high: float,
        anchor: float,
        odd: float,
        step: float,
        scaled: bool,
    ) -> float:
        """The point's coordinate by this box. `anchor` is its place from `low` (0) to `high` (1)."""
        size = max(high - low, 1e-9)
        point, spare = low + anchor * size, size - axis.size
        # The spare length may be at the high edge, at the low edge or at both.
        choices = [point - (anchor - share) * spare for share in (0, 1, 0.5)]
        expected = axis.last + axis.velocity * self.elapsed
        if abs(spare) <= (odd + scaled * _SCALING_RATE * step) * axis.size:
            axis.learn(size, step, quickly=scaled)
            # It moves only as far as both edges agree, or slowly hidden legs would drag it along.
            return point if scaled else sorted([choices[0], choices[1], expected])[1]
        # The object may have stopped just as its boxes turned odd.
        likely = [expected] if axis.odd_seconds else [expected, axis.last]
        located = min(choices, key=lambda choice: min(abs(choice - each) for each in likely))
        if located == point or abs(low) < 0.01 * size:
            # The box's own point is right, or the picture's top or left edge cuts the box off.
            axis.learn(size, step, quickly=True)
            return point
        if not axis.outvoted_by(size, step, scaled, self):
            return located
        steady = abs(size - axis.odd_size) <= odd * size
        self.revised |= steady and (axis.support <= _ONE_BOX_SECONDS or not scaled)
        axis.last, axis.smooth = axis.last + point - located, axis.smooth + point - located
        axis.size, axis.support, axis.odd_seconds = size, axis.odd_seconds, 0.0
        return point


def _gain(seconds: float, time_constant: float) -> float:
    return 1 - math.exp(-seconds / time_constant)
