"""Launch shapes: how wide, how unrolled, how many threads for a row, how many blocks.

The choices depend on the loop alone and not on the card, so that a kernel compiles without one.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from hybrid.jit import ir
from hybrid.jit.passes.distribute import item_count
from hybrid.jit.passes.vectorize import Lockstep

WARP = 32
BLOCK = 256
FULL = 128 * 1024
"""Threads that keep a large GPU busy."""
LOOPING_BLOCKS = 2048
"""The grid of a loop whose threads each take many iterations: two waves or so, which even out the finish."""
RESIDENT_BLOCKS = 256
MOST_BLOCKS = 2**31 - 1
MOST_STATEMENTS = 640
"""What unrolling may grow a loop body to."""
VECTORS = 8
"""That a thread loads at once from all of a loop's streams, and at most four from each."""
_MOST_PIECES = 12


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def inner_loops(body: ir.Body) -> Iterator[ir.Parallel]:
    """The outermost parallel loops in `body`."""
    for stmt in body:
        if isinstance(stmt, ir.Parallel):
            yield stmt
        else:
            for block in ir.blocks(stmt):
                yield from inner_loops(block)


@dataclass(frozen=True)
class Work:
    """One loop, as its members will take it."""

    width: int
    items: int
    """How many groups of `width` iterations there are, at most."""
    exact: bool
    most_unroll: int
    heavy: bool

    @staticmethod
    def of(loop: ir.Parallel, optimize: bool) -> Work:
        body = ir.essential(loop.body)
        heavy = ir.contains(body, ir.For, ir.Loop, ir.Parallel)
        size = max(sum(1 for _ in ir.walk(body)), 1)
        plain = not optimize or ir.contains(loop.body, ir.Allocate, ir.Print, ir.Intrinsic)
        width = 1 if plain else Lockstep(body, loop.indices[-1]).best_width()
        while width > 1 and (
            width * size > MOST_STATEMENTS
            or width > ir.bounds(loop.extents[-1])[1]
            or (heavy and ir.bounds(item_count(loop, width))[1] < FULL // 2)  # threads matter more than width
        ):
            width //= 2
        low, high = ir.bounds(item_count(loop, width))
        unroll = 1 if plain or heavy else max(min(MOST_STATEMENTS // (width * size), 8 if width > 1 else 32), 1)
        return Work(width, max(high, 1), low == high, unroll, heavy)

    def evened(self, size: int) -> Work:
        """Narrower, if a short row then goes into a team of `size` with nothing left over, and so unrolls whole."""
        for factor in (1, 2, 4) if self.exact and self.items > size else ():
            each, left = divmod(self.items * factor, size)
            if not left and self.width >= 2 * factor and each <= min(self.most_unroll * factor, _MOST_PIECES):
                return replace(
                    self, width=self.width // factor, items=self.items * factor, most_unroll=max(each, self.most_unroll)
                )
        return self

    def matched(self, widest: int, size: int) -> Work:
        """As wide as another loop over the same short row, so that each thread takes the same elements in both."""
        if 1 < self.width == widest // 2 and self.exact and self.items % (2 * size) == 0 and self.items <= 8 * size:
            return replace(self, width=widest, items=self.items // 2)
        return self

    def unroll_in_team(self, size: int) -> int:
        """A short row is unrolled whole, so that it stays in registers from one loop to the next."""
        if not self.exact:
            return 1
        each = self.items // size
        return max(each, 1) if each <= self.most_unroll else min(self.most_unroll, 4 if self.width > 1 else 16)

    def unroll_in_grid(self, reduces: bool) -> int:
        wanted = (4 if reduces else 1) * (1 if self.width > 1 else 4)
        # A reduction that one block can take needs no exchange. Past that, more blocks end sooner than longer ones.
        while reduces and wanted > 1 and BLOCK * min(wanted, 8) < self.items < FULL // 4 * wanted:
            wanted //= 2
        while wanted > 1 and (wanted > min(self.most_unroll, 8) or (not reduces and self.items < 2 * FULL * wanted)):
            wanted //= 2
        return wanted


def team_size(rows: ir.Parallel, optimize: bool) -> int:
    """The threads that share one iteration of a loop with parallel loops inside it."""
    count, size = ir.bounds(item_count(rows, 1))[1], 1
    for loop in inner_loops(rows.body):
        work = Work.of(loop, optimize)
        if not work.exact:
            size = max(size, min(power_of_two(work.items), WARP if count >= 512 else BLOCK))
            continue
        each = 1 if work.heavy else min(max(VECTORS // loop.streams, 1), 4) if work.width > 1 else 8
        floor = WARP if count * WARP <= FULL else 4
        wanted = max(power_of_two(ceil_div(work.items, each)), min(power_of_two(work.items), floor))
        most = BLOCK if work.heavy else 512 if work.items <= 512 * 2 * each and count >= 128 else 1024
        size = max(size, min(wanted, most))
    return size


def block_size(threads: int, most: int = BLOCK) -> int:
    """Small loops take small blocks, which spread over more multiprocessors."""
    return max(min(power_of_two(ceil_div(threads, 128)), most), min(power_of_two(threads), 64), WARP)
