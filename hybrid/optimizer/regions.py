"""Groups views by the memory that they may share."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Hashable, Iterable

from hybrid.view import View, byte_range


class Regions:
    """Views whose byte ranges meet, directly or through others, are in one region."""

    def __init__(self, views: Iterable[View]) -> None:
        ranges: dict[Hashable, set[tuple[int, int]]] = defaultdict(set)
        for view in views:
            if view.size:
                ranges[view._storage.space].add(byte_range(view))
        self._spans: dict[Hashable, list[list[int]]] = defaultdict(list)
        for space, each in ranges.items():
            spans = self._spans[space]
            for low, high in sorted(each):
                if spans and low < spans[-1][1]:
                    spans[-1][1] = max(spans[-1][1], high)
                else:
                    spans.append([low, high])

    def of(self, view: View) -> tuple[Hashable, int, int]:
        """The space and the byte range of the region of one of the views, which must not be empty."""
        spans = self._spans[space := view._storage.space]
        low, high = spans[bisect.bisect_right(spans, byte_range(view)[0], key=lambda span: span[0]) - 1]
        return space, low, high

    def meet(self, view: View) -> bool:
        """Whether any view's range meets that of `view`."""
        low, high = byte_range(view)
        spans = self._spans.get(view._storage.space, [])
        at = bisect.bisect_left(spans, high, key=lambda span: span[0])
        return low < high and at > 0 and spans[at - 1][1] > low
