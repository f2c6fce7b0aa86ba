"""The codec against itself, against the `msgpack` library, and against bytes that are not msgpack."""

import msgpack
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from streamproc._protocol import codec
from streamproc._protocol.structure import check_structure
from tests.properties.strategies import damaged, examples, integers, values

dtypes = st.one_of(
    npst.boolean_dtypes(),
    npst.integer_dtypes(),
    npst.unsigned_integer_dtypes(),
    npst.floating_dtypes(),
    npst.complex_number_dtypes(),
)
arrays = npst.arrays(dtypes, npst.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3))
#: Sizes around those at which the ext header or the bin header changes its form.
header_boundaries = st.builds(
    lambda size, less: np.arange(size - less).astype("u1"),
    st.sampled_from([2**4, 2**8, 2**16]),
    st.integers(0, 14),
)
views = st.sampled_from([lambda a: a, np.transpose, lambda a: a[::-2] if a.ndim else a])
claimed_arrays = st.tuples(
    st.sampled_from(["<f4", "|u1", ">i2", "|b1", "<f3", "<i0", "|O", "<U1", "<c32", "f4,f4", ""]),
    st.lists(st.integers(-2, 3) | integers, max_size=4),
    st.sampled_from([0, 1, 4, 8]).map(bytes),
).map(lambda body: msgpack.ExtType(codec.ARRAY_EXT, msgpack.packb(body)))


def size(value):
    """The depth and the elements, as the limits count them."""
    if not isinstance(value, list | dict):
        return 0, 0
    sizes = [size(each) for each in (value if isinstance(value, list) else [*value, *value.values()])]
    return 1 + max((depth for depth, _ in sizes), default=0), sum(1 + elements for _, elements in sizes)


@examples(100)
@given(values)
def test_plain_values_are_ordinary_msgpack(value):
    assert codec.encode(value) == msgpack.packb(value)
    assert codec.decode(msgpack.packb(value)) == value
    assert codec.decode_untrusted(codec.encode(value), 64, 2**20) == value


@examples(100)
@given(arrays | header_boundaries, views)
def test_an_array_is_dtype_shape_and_bytes_in_c_order(array, view):
    array = view(array)
    body = msgpack.packb([array.dtype.str, list(array.shape), array.tobytes(order="C")])
    assert codec.encode([array]) == msgpack.packb([msgpack.ExtType(1, body)])

    decoded = codec.decode_untrusted(msgpack.packb(msgpack.ExtType(1, body)), 1, 1)
    np.testing.assert_array_equal(decoded, array.astype(array.dtype.newbyteorder("=")), strict=True)
    assert decoded.flags.writeable and decoded.flags.aligned


@examples(100)
@given(values.map(lambda value: [value]), st.booleans())
@example([bytes(70_000), "x" * 70_000, [0] * 70_000, dict.fromkeys(range(70_000))], False)
@example(
    [msgpack.ExtType(1, b"\x91" * length) for length in (1, 2, 3, 4, 8, 16, 300, 70_000)] + [[0.5]], True
)
def test_the_structure_limits_are_exact(value, single_floats):
    try:
        data = msgpack.packb(value, use_single_float=single_floats)
    except OverflowError:
        data = msgpack.packb(value)
    depth, elements = size(value)
    check_structure(data, depth, elements)
    with pytest.raises(ValueError, match="--max-depth"):
        check_structure(data, depth - 1, elements)
    with pytest.raises(ValueError, match="--max-elements"):
        check_structure(data, depth, elements - 1)


@examples(300)
@given(st.binary(max_size=40) | damaged(values) | damaged(claimed_arrays))
@example(b"\xdd\xff\xff\xff\xff")
@example(b"\x91" * 100_000)
@example(b"\x81\x80\x00")
@example(b"\xd7\xff" + b"\xff" * 8)
def test_any_bytes_decode_within_the_limits_or_raise_value_error(data):
    try:
        check_structure(data, 3, 20)
    except ValueError as error:
        assert "the limit of" in str(error)
    try:
        value = codec.decode_untrusted(data, 3, 20)
    except ValueError as error:
        assert str(error)
    else:
        depth, elements = size(value)
        assert depth <= 3 and elements <= 20
        if isinstance(value, np.ndarray):
            assert value.dtype.kind in "biufc" and value.nbytes <= len(data)
