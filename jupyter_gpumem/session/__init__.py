"""One process's tracking. It knows no IPython: a front end begins and ends its spans."""

from ..move.idle import IdleParking
from .frontend import Frontend, Settings
from .session import Session

__all__ = ["Frontend", "IdleParking", "Session", "Settings"]
