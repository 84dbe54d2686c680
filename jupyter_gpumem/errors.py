"""The one exception that the package raises on purpose."""


class GpumemError(Exception):
    """A request that cannot be carried out. The message says why."""
