"""A set of variables that grows by one in constant time, however large it is."""

import functools


class Owners:
    """The variables that lead to an object. Objects with the same ones share one of these."""

    def __init__(self, earlier: "Owners | None", newest: str) -> None:
        self._earlier, self._newest = earlier, newest
        self.count: int = earlier.count + 1 if earlier else 1

    @functools.cached_property
    def names(self) -> frozenset[str]:
        names = []
        link: Owners | None = self
        while link:
            names.append(link._newest)
            link = link._earlier
        return frozenset(names)
