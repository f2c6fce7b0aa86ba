import pickle

import numpy as np
import pytest
import torch

from streamproc.errors import Overloaded
from streamproc.tensors import StateTable


def test_rows_keep_their_values_as_the_table_grows(device):
    table = StateTable((2,), device=device, rows=1)
    rows = [table.add([n, -n]) for n in range(9)]
    table.scatter([rows[7], rows[0]], torch.tensor([[70.0, 71.0], [1.0, 2.0]]))
    assert table.gather([rows[0], rows[8], rows[7]]).tolist() == [[1, 2], [8, -8], [70, 71]]
    assert len(table) == 9


def test_a_reused_row_holds_nothing_of_its_last_stream(device):
    table = StateTable((2,), device=device, rows=1, max_rows=1)
    table.remove(table.add(np.ones(2)))
    assert table.add().read().tolist() == [0, 0]


def test_a_full_table_refuses_and_never_moves(device):
    table = StateTable((), device=device, rows=3, max_rows=3)
    address = table.tensor.data_ptr()
    rows = [table.add() for _ in range(3)]
    with pytest.raises(Overloaded, match="all 3 rows"):
        table.add()
    assert table.tensor.data_ptr() == address
    assert sorted(table.indices(rows).tolist()) == [1, 2, 3]


def test_growth_stops_at_max_rows():
    table = StateTable((), rows=2, max_rows=3)
    for _ in range(3):
        table.add()
    with pytest.raises(Overloaded):
        table.add()


def test_removed_and_foreign_rows_are_refused(device):
    table = StateTable((2,), device=device)
    removed = table.add()
    table.remove(removed)
    successor = table.add([5, 5])
    for row in (removed, StateTable((2,)).add()):
        for use in (table.remove, lambda row: table.scatter([row], torch.ones(1, 2))):
            with pytest.raises(ValueError, match="removed, or belongs to another"):
                use(row)
    assert successor.read().tolist() == [5, 5]


def test_bad_values_change_nothing(device):
    table = StateTable((2,), device=device)
    row = table.add()
    with pytest.raises(ValueError, match=r"shape \(1,\), not \(2,\)"):
        table.add([1])
    with pytest.raises(ValueError, match=r"shape \(2,\), not \(1, 2\)"):
        table.scatter([row], torch.ones(2))
    with pytest.raises(ValueError, match="twice"):
        table.scatter([row, row], torch.ones(2, 2))
    assert len(table) == 1
    assert not table.tensor.any()


def test_values_are_converted_and_keep_no_autograd_history(device):
    table = StateTable((2,), dtype=torch.float16, device=device)
    row = table.add()
    table.scatter([row], torch.ones(1, 2, requires_grad=True) * 2)
    assert row.read().tolist() == [2, 2]
    assert not table.tensor.requires_grad


def test_inference_mode_can_come_and_go(device):
    with torch.inference_mode():
        table = StateTable((1,), device=device, rows=1)
        rows = [table.add(), table.add()]
        values = table.gather(rows) + 1
    table.scatter(rows, values)
    assert table.gather([*rows, table.add()]).tolist() == [[1], [1], [0]]


def test_a_table_is_never_copied_into_a_snapshot():
    with pytest.raises(TypeError, match="attribute of the handler"):
        pickle.dumps(StateTable((2,)).add())
