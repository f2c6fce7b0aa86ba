"""Helpers for handlers whose model and state live on a device. Importing this imports torch.

- `StateTable` keeps each stream's tensor state in a `Row` of one table.
- `PageTable` keeps each stream's growing state in a `PagedSequence`, and gives batches with their masks.
- `KVCache` is a `PageTable` for a transformer, whose `TokenBatch` attends to the pages where they lie.
- `Graphed` runs a function through CUDA graphs, one for each of a few batch sizes.
- `Uploader` starts an `Upload` of host arrays that overlaps the running batch.

Each works on a CPU too, with the same logic, so a handler needs one code path.
"""

from streamproc.tensors._graphed import Graphed
from streamproc.tensors._kv_cache import KVCache, TokenBatch
from streamproc.tensors._pages import PagedSequence, PageTable
from streamproc.tensors._table import Row, StateTable
from streamproc.tensors._upload import Upload, Uploader

__all__ = [
    "Graphed",
    "KVCache",
    "PageTable",
    "PagedSequence",
    "Row",
    "StateTable",
    "TokenBatch",
    "Upload",
    "Uploader",
]
