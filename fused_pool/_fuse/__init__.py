"""`fuse`: what a guarded weight does with lookups and L2 terms, and how its optimizer steps it."""

from .._weight import guard
from . import lookups, passes, squares

guard.HANDLERS.update(lookups.HANDLERS | passes.HANDLERS | squares.HANDLERS)
