"""Each stream's tensor state as one row of a table on the device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch

from streamproc.errors import Overloaded


class StateTable:
    """Rows of one shape and dtype, so that a batch's state is read and written by one kernel each.

        def __init__(self, device):
            self.table = StateTable((256,), device=device)

        def open(self):
            return self.table.add()

        def release(self, row):
            self.table.remove(row)

        @streamproc.batched
        def step(self, items):
            rows = [row for row, _ in items]
            state = self.cell(inputs, self.table.gather(rows))
            outputs = state.cpu().numpy()
            self.table.scatter(rows, state)  # last: a batch that fails is run again
            return list(outputs)

    The default snapshot saves a row's values and restores them into a new row of the restoring
    worker's table. For that, the table must be an attribute of the handler, set in `__init__`.

    The table starts with room for `rows` and doubles when full, up to `max_rows`. It is not thread-safe:
    use it from `open`, `process`, batched methods and `release`, not from `decode`.
    """

    def __init__(
        self,
        shape: Sequence[int],
        *,
        dtype: torch.dtype = torch.float32,
        device: str | torch.device = "cpu",
        rows: int = 64,
        max_rows: int | None = None,
    ) -> None:
        if rows < 1 or (max_rows is not None and max_rows < 1):
            raise ValueError(f"a table needs rows >= 1 and max_rows >= 1, not {rows} and {max_rows}")
        self._max_rows = max_rows
        self._indices: dict[Row, int] = {}
        self._free: list[int] = []
        #: The whole table, for code that indexes it itself with `indices`. Row 0 belongs to no stream: it
        #: takes the writes of a batch's padding. Growing replaces this tensor, so a table that is used
        #: inside a `Graphed` function needs `rows == max_rows`.
        self.tensor = torch.zeros((1, *shape), dtype=dtype, device=device)
        self._resize(rows)

    def __len__(self) -> int:
        """The number of rows in use."""
        return len(self._indices)

    def add(self, values: Any = None) -> Row:
        """Return a new row that holds `values` (a tensor or an array), or zeros."""
        if not self._free:
            if len(self) == self._max_rows:
                raise Overloaded(f"all {self._max_rows} rows of the state table are in use")
            self._resize(2 * len(self))
        # Filled before it is taken, so that bad values cost no row.
        slot = self.tensor[self._free[-1]]
        if values is None:
            slot.zero_()
        else:
            slot.copy_(_checked(values, slot.shape))
        row = Row(self)
        self._indices[row] = self._free.pop()
        return row

    def remove(self, row: Row) -> None:
        """Free a row for another stream. Call this from the handler's `release`."""
        self._free += self._look_up([row])
        del self._indices[row]

    def gather(self, rows: Sequence[Row]) -> torch.Tensor:
        """Return a copy of the rows' values, stacked in the order given."""
        return self.tensor.index_select(0, self.indices(rows))

    def scatter(self, rows: Sequence[Row], values: torch.Tensor) -> None:
        """Store `values[i]` in `rows[i]`. Do this last, once the batch can no longer fail."""
        if len(set(rows)) != len(rows):
            raise ValueError("a row appears twice in one scatter, so its value would be undefined")
        values = _checked(values, (len(rows), *self.tensor.shape[1:]))
        self.tensor.index_copy_(0, self.indices(rows), values.to(self.tensor))

    def indices(self, rows: Sequence[Row]) -> torch.Tensor:
        """Return the rows' positions in `tensor`, as int64 on the table's device."""
        indices = torch.from_numpy(np.array(self._look_up(rows), np.int64))
        return indices.to(self.tensor.device, non_blocking=True)

    def _look_up(self, rows: Sequence[Row]) -> list[int]:
        # Checked on the host: a bad index on a GPU would poison the context.
        try:
            return [self._indices[row] for row in rows]
        except KeyError:
            raise ValueError("the row was removed, or belongs to another table") from None

    def _resize(self, rows: int) -> None:
        old = self.tensor
        size = 1 + min(rows, self._max_rows or rows)
        # A tensor made in inference mode could not be written outside it.
        with torch.inference_mode(False):
            tensor = torch.zeros((size, *old.shape[1:]), dtype=old.dtype, device=old.device)
        tensor[: len(old)] = old
        self.tensor = tensor
        self._free += reversed(range(len(old), size))

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a snapshot cannot hold a whole StateTable: make the table an attribute of the handler "
            "in __init__, so that its rows refer to it"
        )


class Row:
    """One stream's place in a `StateTable`, from `StateTable.add`. Keep it in the stream's state."""

    __slots__ = ("_table",)

    def __init__(self, table: StateTable) -> None:
        self._table = table

    def read(self) -> torch.Tensor:
        """Return a copy of the row's values. `table.add(values)` is the way back, for a `restore`."""
        return self._table.gather([self])[0]

    def __reduce__(self) -> tuple[Any, ...]:
        # Only the public method's name is stored, so old snapshots outlive changes to this module.
        return self._table.add, (self.read(),)


def _checked(values: Any, shape: Sequence[int]) -> torch.Tensor:
    tensor = values.detach() if isinstance(values, torch.Tensor) else torch.from_numpy(np.array(values))
    if tensor.shape != tuple(shape):
        raise ValueError(f"the values have shape {tuple(tensor.shape)}, not {tuple(shape)}")
    return tensor
