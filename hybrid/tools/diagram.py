"""What a picture shows, and where: steps run down the page, and what passes between distant ones runs in lanes."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

CARD, MEMBER, CHIP, PITCH = 46, 16, 20, 25
"""Heights: of a step, of each task that is listed in it, of an array, and from one array to the next."""
_GAP, _HEADING, _ARM, _PAD = 20, 40, 18, 10
_TALLEST = 1400
"""A picture that is taller is cut into columns."""


@dataclass(frozen=True, eq=False)
class Chip:
    """An array or a Param."""

    name: str
    detail: str
    kind: str
    note: str = ""
    """What is written beside it, such as the size of its copy."""
    array: Hashable = None
    """Equal for the outputs that are one array, which may then share a lane."""


@dataclass(frozen=True)
class Member:
    """One of the tasks of a fused step, or a line that stands for several."""

    name: str
    detail: str
    kind: str | None


@dataclass(eq=False)
class Card:
    """A step, or the head of a loop or a branch."""

    title: str
    subtitle: str
    kind: str
    hint: str = ""
    time: str = ""
    share: float | None = None
    members: list[Member] = field(default_factory=list)
    inputs: list[Chip] = field(default_factory=list)
    """What comes from outside the graph."""
    outputs: list[Chip] = field(default_factory=list)
    sources: list[Chip] = field(default_factory=list)
    """The outputs of other cards that it reads."""
    downloads: dict[Chip, Chip] = field(default_factory=dict)
    arms: list[tuple[str, list[Card]]] = field(default_factory=list)

    @property
    def text_height(self) -> float:
        return CARD + MEMBER * len(self.members) + 4 * bool(self.members)


@dataclass(frozen=True)
class Section:
    """A graph."""

    title: str
    caption: str
    cards: list[Card]


def every_card(cards: Sequence[Card]) -> Iterator[Card]:
    for card in cards:
        yield card
        for _, body in card.arms:
            yield from every_card(body)


@dataclass(frozen=True)
class Frame:
    card: Card
    top: float
    bottom: float
    depth: int


@dataclass(eq=False)
class Net:
    """One array's way from the steps that write it to the steps that read it."""

    sources: list[Chip]
    sinks: list[Card]
    taps: list[float] = field(default_factory=list)
    """The height at which it enters each sink."""
    lane: int = 0
    top: float = 0
    bottom: float = 0


class Layout:
    """Heights on one long strip, which `cuts` divides into columns."""

    def __init__(self, sections: Sequence[Section]) -> None:
        self.cards = [card for section in sections for card in every_card(section.cards)]
        self.straight: dict[Card, Chip] = {}
        """The input that comes from directly above."""
        for above, card in zip(self.cards, self.cards[1:], strict=False):
            if near := [chip for chip in above.outputs if chip in card.sources]:
                self.straight[card] = near[-1]
        self.nets = self._nets()
        self.spans: dict[Card, tuple[float, float]] = {}
        self.middles: dict[Chip, float] = {}
        self.headings: list[tuple[Section, float]] = []
        self.frames: list[Frame] = []
        self.arms: list[tuple[str, float, Card]] = []
        self._breaks: dict[float, int] = {}
        self.height = 0.0
        for section in sections:
            self._breaks[self.height] = -1
            self.headings.append((section, self.height + _HEADING / 2 - 4))
            self.height += _HEADING
            self._place(section.cards, 0)
        self.depth = max((frame.depth + 1 for frame in self.frames), default=0)
        self.lanes = self._route()

    def _nets(self) -> list[Net]:
        nets: dict[Chip, Net] = {}
        for card in self.cards:
            arrays = defaultdict(list)
            for chip in card.sources:
                if chip is not self.straight.get(card):
                    arrays[chip.array].append(chip)
            for chips in arrays.values():
                joined = dict.fromkeys(nets.get(chip) or Net([chip], []) for chip in chips)
                sinks = dict.fromkeys([*(sink for net in joined for sink in net.sinks), card])
                net = Net([chip for net in joined for chip in net.sources], list(sinks))
                nets.update(dict.fromkeys(net.sources, net))
        return list(dict.fromkeys(nets.values()))

    def _place(self, cards: Sequence[Card], depth: int) -> None:
        for card in cards:
            if card is not cards[0]:
                self._breaks[self.height - _GAP / 2] = depth
            top = self.height
            self.height += _PAD * bool(card.arms)
            taps = sum(card in net.sinks for net in self.nets)
            bottom = self.height + max(card.text_height, PITCH * len(card.inputs), 10 * taps + 12)
            self.spans[card], self.height = (self.height, bottom), bottom + 2 * bool(card.outputs)
            for chip in sorted(card.outputs, key=lambda chip: chip in self.straight.values()):
                self.height += PITCH
                self.middles[chip] = self.height - CHIP / 2
            self.height += _GAP
            for name, body in card.arms:
                if name:
                    self.arms.append((name, self.height - 4, card))
                    self.height += _ARM
                self._place(body, depth + 1)
            if card.arms:
                self.frames.insert(0, Frame(card, top, self.height - _GAP + _PAD, depth))
                self.height += _PAD

    def _route(self) -> int:
        """Short nets take the inner lanes, so that few cross. Gives the number of lanes."""
        for net in self.nets:
            heights = [*(self.middles[chip] for chip in net.sources), *(y for c in net.sinks for y in self.spans[c])]
            net.top, net.bottom = min(heights), max(heights)
        lanes: list[list[Net]] = []
        for net in sorted(self.nets, key=lambda net: net.bottom - net.top):
            free = (k for k, lane in enumerate(lanes) if all(n.bottom < net.top or net.bottom < n.top for n in lane))
            net.lane = next(free, len(lanes))
            lanes += [[]] * (net.lane == len(lanes))
            lanes[net.lane].append(net)
        for net in self.nets:
            for card in net.sinks:
                peers = sorted((other for other in self.nets if card in other.sinks), key=lambda other: other.lane)
                net.taps.append(sum(self.spans[card]) / 2 + 10 * (peers.index(net) - (len(peers) - 1) / 2))
            heights = [*(self.middles[chip] for chip in net.sources), *net.taps]
            net.top, net.bottom = min(heights), max(heights)
        return len(lanes)

    def columns(self, width: float) -> int:
        """How many of that width give the whole the shape of a slide."""
        return 1 if self.height <= _TALLEST else max(2, round(math.sqrt(self.height * 1.6 / width)))

    def cuts(self, columns: int) -> list[float]:
        """Where each column starts, and where the last one ends."""
        cuts = [0.0]
        for left in range(min(columns, len(self._breaks)), 1, -1):
            ideal = cuts[-1] + (self.height - cuts[-1]) / left
            costs = {
                y: abs(y - ideal) + 80 * depth + 40 * sum(net.top < y < net.bottom for net in self.nets)
                for y, depth in self._breaks.items()
                if y > cuts[-1]
            }
            cuts += [min(costs, key=costs.__getitem__)] if costs else []
        return [*cuts, self.height]
