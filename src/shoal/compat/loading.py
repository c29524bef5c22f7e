"""Torch's private names for a `DataLoader`'s passes."""

import operator
from collections.abc import Callable

from torch.utils.data import DataLoader

from shoal.compat.borrowing import borrow

LoaderIterator: type = borrow("torch.utils.data.dataloader._BaseDataLoaderIter")
batches_taken: Callable[[object], int] = operator.attrgetter("_num_yielded")
begin_pass = DataLoader.__iter__  # Torch's own, which a checkpointer replaces.
