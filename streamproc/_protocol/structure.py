"""Limits on a msgpack value's nesting and size, checked before anything is allocated for it."""

# By first byte: the width of the length that follows, and the bytes after it that the length leaves out.
_OPAQUE = {
    0xC4: (1, 0),
    0xC5: (2, 0),
    0xC6: (4, 0),  # bin
    0xC7: (1, 1),
    0xC8: (2, 1),
    0xC9: (4, 1),  # ext
    0xD9: (1, 0),
    0xDA: (2, 0),
    0xDB: (4, 0),  # str
}
# By first byte: the width of the count that follows, and the values per count.
_CONTAINERS = {0xDC: (2, 1), 0xDD: (4, 1), 0xDE: (2, 2), 0xDF: (4, 2)}
# By first byte: the whole size of a value that has no length field; 0 for the rest.
_SIZES = bytes(
    [1] * 0x80
    + [0] * 0x20
    + [1 + length for length in range(0x20)]
    + [1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 5, 9, 2, 3, 5, 9, 2, 3, 5, 9, 3, 4, 6, 10, 18, 0, 0, 0, 0, 0, 0, 0]
    + [1] * 0x20
)


def check_structure(data: bytes | memoryview, max_depth: int, max_elements: int) -> None:
    """Raise ValueError past a limit. Malformed data is left for the decoder to name."""
    end = len(data)
    if end and data[0] in _OPAQUE:
        return
    at, elements, left = 0, 0, 1
    outer: list[int] = []
    while at < end:
        if not left:
            if not outer:
                return
            left = outer.pop()
            continue
        left -= 1
        first = data[at]
        if size := _SIZES[first]:
            at += size
        elif first in _OPAQUE:
            width, extra = _OPAQUE[first]
            at += 1 + width + extra + int.from_bytes(data[at + 1 : at + 1 + width])
        else:
            width, each = _CONTAINERS.get(first, (0, 2 if first < 0x90 else 1))
            outer.append(left)
            left = each * (int.from_bytes(data[at + 1 : at + 1 + width]) if width else first & 0x0F)
            at += 1 + width
            elements += left
            if len(outer) > max_depth:
                raise ValueError(f"it is nested deeper than the limit of {max_depth} (--max-depth)")
            if elements > max_elements:
                raise ValueError(
                    f"it has more than the limit of {max_elements} elements (--max-elements); send an array"
                )
