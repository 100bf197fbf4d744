"""`fuse`: what a guarded weight does with lookups and L2 terms, and how its optimizer steps it."""

from .._weight import guard
from . import likes, lookups, passes, squares

guard.HANDLERS.update(likes.HANDLERS | lookups.HANDLERS | passes.HANDLERS | squares.HANDLERS)
