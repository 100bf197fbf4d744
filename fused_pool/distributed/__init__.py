"""Tables on several ranks of `torch.distributed`, which exchange only the rows that they touch.

Every function here is a collective: all the ranks of the group must call it, in the same order.
"""

from .._ddp.average import average_gradients
from ._checkpoint import load, save
from ._model import shard, shard_tables

__all__ = ["average_gradients", "load", "save", "shard", "shard_tables"]
