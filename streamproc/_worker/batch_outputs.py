"""Checks that a batched method returned one output for each item."""

from collections.abc import Mapping
from typing import Any

from streamproc._worker.faults import HANDLER_FAULTS

_ADVICE = "return a list with one output for each item, such as `list(zip(first, second))`"


class Ambiguous(ValueError):
    """The outputs may be one for each item, or each for the whole batch. A batch of one item will tell."""


class OutputCheck:
    """For one method.

    Counting is not enough. `return scores, states` has the right length whenever a batch has two items, and
    would give one stream all the scores. So this remembers whether the length has followed the batch's size.
    """

    def __init__(self, name: str, can_run_again: bool) -> None:
        """`can_run_again` says that `Ambiguous` rolls the frames back and runs them again, and fails none."""
        self._name, self._can_run_again = name, can_run_again
        #: Whether the next batch is to have one item.
        self.wants_one_item = False
        #: A size of batch for which the method has returned as many outputs, and whether another has too.
        self._matched_size: int | None = None
        self._follows_size = False
        #: How many outputs the method has returned for a batch of another size.
        self._fixed_count: int | None = None

    def split(self, returned: Any, size: int) -> list[Any]:
        """The outputs of a batch of `size` items. Raises ValueError if there is not one for each."""
        if self._follows_size and type(returned) is list and len(returned) == size:
            return returned
        self.wants_one_item &= size > 1
        try:
            if isinstance(returned, str | bytes | Mapping):
                raise TypeError
            outputs = list(returned)
        except HANDLER_FAULTS:
            raise self._miscount(f"a {type(returned).__name__}", size) from None
        if len(outputs) != size:
            if size == 1 or _may_be_whole_batch(outputs, size):
                self._fixed_count = len(outputs)
            raise self._miscount(f"{len(outputs)} outputs", size)
        if self._matched_size is None:
            self._matched_size = size
        self._follows_size |= size != self._matched_size
        self.wants_one_item &= not self._follows_size
        if self._follows_size or size == 1 or not _may_be_whole_batch(outputs, size):
            return outputs
        doubt = (
            f"{self._name} returned a {type(returned).__name__} of {size} values for {size} items, "
            f"and each may be for the whole batch; {_ADVICE}"
        )
        # A list is the usual thing to return, so it is doubted only if it looks like a model's outputs.
        all_have_a_row_each = all(_is_array(each) and each.shape[:1] == (size,) for each in outputs)
        if size == self._fixed_count or (isinstance(returned, tuple) and not self._can_run_again):
            raise ValueError(doubt)
        if self._can_run_again and (isinstance(returned, tuple) or all_have_a_row_each):
            self.wants_one_item = True
            raise Ambiguous(doubt)
        return outputs

    def _miscount(self, got: str, size: int) -> ValueError:
        return ValueError(f"{self._name} returned {got} for {size} items; it must return one for each")


def _may_be_whole_batch(outputs: list[Any], size: int) -> bool:
    # Items' outputs are alike, whereas all the batch's boxes and the item that each belongs to are not.
    kinds = {(len(each.shape), str(getattr(each, "dtype", ""))) for each in outputs if _is_array(each)}
    return len(kinds) > 1 or any(_has_axis(each, size) for each in outputs)


def _is_array(value: Any) -> bool:
    return isinstance(getattr(value, "shape", None), tuple)


def _has_axis(value: Any, size: int, depth: int = 2) -> bool:
    if _is_array(value):
        return size in value.shape
    if isinstance(value, list | tuple):
        return len(value) == size or (depth > 0 and any(_has_axis(each, size, depth - 1) for each in value))
    if isinstance(value, Mapping):
        return depth > 0 and any(_has_axis(each, size, depth - 1) for each in value.values())
    return False
