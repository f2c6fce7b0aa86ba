"""Values, damaged bytes and settings that the property tests share."""

import msgpack
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from tests.simulation.machine import LONG


def examples(count):
    """Seeded, so that a run of the tests depends on the code alone, except in the long profile."""
    return settings(
        max_examples=count * 20 if LONG else count,
        derandomize=not LONG,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


integers = st.integers(-(2**63), 2**64 - 1)
scalars = st.none() | st.booleans() | integers | st.floats(allow_nan=False) | st.text() | st.binary()
#: Long enough for the 16-bit headers of text, bytes, lists and maps.
long_values = st.sampled_from(["é" * 200, b"\x91" * 300, [0] * 16, dict.fromkeys(range(16))])
values = st.recursive(
    scalars | long_values,
    lambda inner: (
        st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=4) | integers, inner, max_size=4)
    ),
    max_leaves=8,
)


@st.composite
def damaged(draw, originals):
    """Packed, and then with a few bytes changed, added or removed."""
    data = bytearray(msgpack.packb(draw(originals)))
    for _ in range(draw(st.integers(0, 3))):
        start = draw(st.integers(0, len(data)))
        data[start : start + draw(st.sampled_from([1, 0, 4, len(data)]))] = draw(st.binary(max_size=4))
    return bytes(data)
