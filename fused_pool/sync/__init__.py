"""Refreshes a served model with the rows that training has changed."""

from ._publisher import Publisher
from ._subscriber import Subscriber

__all__ = ["Publisher", "Subscriber"]
