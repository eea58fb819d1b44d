"""Draws a diagram as SVG, on an opaque panel so that it reads on a light page and on a dark one."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from hybrid.tools.canvas import FONTS, arrowhead, box, element, fitted, group, label, measure, path
from hybrid.tools.diagram import CARD, CHIP, MEMBER, PITCH, Card, Chip, Layout, Member, Net, Section
from hybrid.tools.text import markup

_INK, _MUTED, _LINE, _EDGE, _HEAT = "#1c2430", "#5b6675", "#8591a1", "#d5dae1", "#e5484d"
_CARDS = {  # fill and outline
    "Python kernel": ("#eaf2ff", "#3b76d9"),
    "library call": ("#ebf7e4", "#4e9a22"),
    "CUDA kernel": ("#e2f6f6", "#14919b"),
    "fused tasks": ("#fdebf3", "#c9418a"),
    "loop or branch": ("#f0eaff", "#7c56d6"),
}
_CHIPS = {
    "host array": ("#fff4dc", "#d9981e"),
    "device array": ("#e3e8ef", "#66758a"),
    "temporary": ("#ffffff", "#a9b2bf"),
    "Param": ("#ffe9e0", "#e0663a"),
}
_NETS = "#5b7fb8", "#b5793a", "#4f9a7d", "#a565a8", "#8b8f3c", "#c0636b"
_MARGIN, _LANE, _INSET, _REACH, _TURN = 24, 15, 10, 30, 7
_NAME_ROOM, _DETAIL_ROOM = 120, 170


def _chip_texts(chip: Chip) -> tuple[str, str]:
    return fitted(chip.name, _NAME_ROOM, 11, bold=True), fitted(chip.detail, _DETAIL_ROOM, 11)


def _chip_width(chip: Chip) -> float:
    name, detail = _chip_texts(chip)
    return measure(name, 11, bold=True) + measure(detail, 11) + 20 + 6 * bool(name and detail)


def _chip(chip: Chip, left: float, middle: float) -> str:
    (name, detail), width = _chip_texts(chip), _chip_width(chip)
    split = left + 11 + measure(name, 11, bold=True)  # in a wider font both texts grow away from it
    return group(
        f"{chip.name} {chip.detail}",
        box(left, middle - CHIP / 2, width, CHIP, CHIP / 2, *_CHIPS[chip.kind]),
        label(split, middle, name, 11, _INK, "end", bold=True),
        label(split + 6 * bool(name), middle, detail, 11, _MUTED),
    )


def _time_width(card: Card) -> float:
    return measure(card.time, 11, bold=True) + 10 * bool(card.time)


def _member_width(member: Member) -> float:
    return 28 + measure(member.name, 11, bold=True) + measure(member.detail, 11)


def _member(member: Member, left: float, middle: float, room: float) -> str:
    name = fitted(member.name, room - 28 - min(measure(member.detail, 11), room / 2.5), 11, bold=True)
    detail = fitted(member.detail, room - 28 - measure(name, 11, bold=True), 11)
    if member.kind is None:
        return label(left + 14, middle, detail, 11, _MUTED)
    mark = box(left, middle - 4.5, 9, 9, 2, *_CARDS[member.kind])
    return (
        mark
        + label(left + 14, middle, name, 11, _INK, bold=True)
        + label(left + room, middle, detail, 11, _MUTED, "end")
    )


class _Column:
    """The part of the strip between two heights. Each column is only as wide as its own contents."""

    def __init__(self, layout: Layout, top: float, bottom: float) -> None:
        self.layout, self.top, self.bottom = layout, top, bottom
        self.cards = [card for card in layout.cards if top <= layout.spans[card][0] < bottom]
        self.nets = [net for net in layout.nets if net.top < bottom and net.bottom > top]
        self.frames = [frame for frame in layout.frames if frame.top < bottom and frame.bottom > top]
        self.headings = [(section, y) for section, y in layout.headings if top <= y < bottom]
        self.depth = max((frame.depth + 1 for frame in self.frames), default=0)
        titles = (max(measure(c.title, 13, True) + _time_width(c), measure(c.subtitle, 11)) + 26 for c in layout.cards)
        outputs = (_chip_width(chip) for card in layout.cards for chip in card.outputs)
        members = (_member_width(member) + 26 for card in layout.cards for member in card.members)
        self.card_width = max([min(max([170, *titles, *members]), 300), *outputs])
        outside = [chip for card in self.cards for chip in (*card.inputs, *card.downloads.values())]
        self.shore = max((_chip_width(chip) + measure(chip.note, 10) + 8 for chip in outside), default=0)
        """The right edge of the arrays that are outside the graph."""
        self.left = self.shore + _REACH * bool(outside) + _INSET * self.depth
        self.right, self.centre = self.left + self.card_width, self.left + self.card_width / 2
        self.reach = max((self._lane(net) for net in self.nets), default=self.right)
        captions = (self._heading_width(section) for section, _ in self.headings)
        self.width = max([self.reach + _INSET * self.depth + 6 * bool(self.nets), *captions])

    def _title(self, section: Section) -> str:
        return fitted(section.title, 340, 15, bold=True)

    def _heading_width(self, section: Section) -> float:
        return measure(self._title(section), 15, True) + measure(section.caption, 11) + 12

    def _lane(self, net: Net) -> float:
        return self.right + 22 + _LANE * net.lane

    def shapes(self) -> Iterator[str]:
        for section, y in self.headings:
            title = self._title(section)
            yield group(section.title, label(0, y, title, 15, _INK, bold=True))
            crossed = any(net.top < y < net.bottom for net in self.nets)
            end = max(self.right, self._heading_width(section)) if crossed else self.width
            yield label(end, y + 1, section.caption, 11, _MUTED, "end")
            yield box(0, y + 13, self.width, 1, 0, _EDGE)
        for frame in self.frames:
            inset, top = _INSET * (self.depth - frame.depth), max(frame.top, self.top)
            left, right = self.left - inset, self.reach + inset
            fill = "#faf8ff" if frame.depth % 2 == 0 else "#f5f1fe"
            yield box(left, top, right - left, min(frame.bottom, self.bottom) - top, 12, fill, "#bba7ec")
            for name, y, card in self.layout.arms:
                if card is frame.card and self.top <= y < self.bottom:
                    yield label(left + 10, y + 4, name, 11, _CARDS["loop or branch"][1], bold=True)
                    yield path("#d3c6f3", "M", left + 18 + measure(name, 11, True), y + 4, "H", right - 8, dashed=True)
        if resumed := sorted((frame for frame in self.frames if frame.top < self.top), key=lambda frame: frame.depth):
            left, text = self.left - _INSET * self.depth, "in " + ", ".join(frame.card.title for frame in resumed)
            yield label(
                left + 4, self.top - 9, fitted(text, self.centre - left - 12, 10), 10, _CARDS["loop or branch"][1]
            )
        for net in self.nets:
            yield from self._net(net)
        for card, chip in self.layout.straight.items():
            start, end = self.layout.middles[chip], self.layout.spans[card][0]
            if start < self.bottom and end > self.top:
                yield path(_LINE, "M", self.centre, max(start, self.top - 12), "V", min(end - 5, self.bottom + 10))
                yield arrowhead(self.centre, min(end, self.bottom + 14), 0, 1, _LINE)
        for card in self.cards:
            yield from self._card(card)

    def _net(self, net: Net) -> Iterator[str]:
        number = self.layout.nets.index(net)
        x, colour = self._lane(net), _NETS[number % len(_NETS)]
        parts = [
            path(colour, "M", x, max(net.top + _TURN, self.top - 6), "V", min(net.bottom - _TURN, self.bottom + 6))
        ]
        ends = [(self.centre + _chip_width(chip) / 2, self.layout.middles[chip], False) for chip in net.sources]
        for end, y, enters in (*ends, *((self.right + 5, y, True) for y in net.taps)):
            if self.top <= y < self.bottom:
                turn = _TURN if y == net.top else -_TURN if y == net.bottom else 0
                parts.append(path(colour, "M", end, y, "H", x - _TURN, "Q", x, y, x, y + turn))
                parts.append(arrowhead(self.right, y, -1, 0, colour) if enters else "")
                parts.append("" if turn else element("circle", cx=x, cy=y, r=2.4, fill=colour))
        for y, crosses in ((self.top - 12, net.top < self.top), (self.bottom + 12, net.bottom > self.bottom)):
            if crosses:  # the same number marks where it goes on
                parts.append(element("circle", cx=x, cy=y, r=7, fill=colour))
                parts.append(label(x, y, str(number + 1), 8 if number < 99 else 6, "#fff", "middle", bold=True))
        yield group(f"{net.sources[0].name} {net.sources[0].detail}", *parts)

    def _outside(self, chip: Chip, y: float, end: float, inwards: bool) -> Iterator[str]:
        left, colour = self.shore - _chip_width(chip), _CHIPS[chip.kind][1]
        yield path(colour, "M", self.shore + 5 * (not inwards), y, "H", end - 5 * inwards)
        yield arrowhead(end, y, 1, 0, colour) if inwards else arrowhead(self.shore, y, -1, 0, colour)
        yield _chip(chip, left, y)
        yield label(left - 7, y, chip.note, 10, _MUTED, "end")

    def _card(self, card: Card) -> Iterator[str]:
        (top, bottom), middles = self.layout.spans[card], self.layout.middles
        middle, room = (top + bottom) / 2, self.card_width - 24
        for k, chip in enumerate(card.inputs):
            yield from self._outside(chip, middle + PITCH * (k - (len(card.inputs) - 1) / 2), self.left, True)
        if card.outputs:
            yield path(_LINE, "M", self.centre, bottom, "V", max(middles[chip] for chip in card.outputs))
        for chip in card.outputs:
            left = self.centre - _chip_width(chip) / 2
            if chip in card.downloads:
                yield from self._outside(card.downloads[chip], middles[chip], left, False)
            yield _chip(chip, left, middles[chip])
        head = middle - (card.text_height - CARD) / 2
        yield group(
            card.hint,
            box(self.left, top, self.card_width, bottom - top, 7, *_CARDS[card.kind]),
            label(
                self.left + 12, head - 9, fitted(card.title, room - _time_width(card), 13, True), 13, _INK, bold=True
            ),
            label(self.left + 12, head + 8, fitted(card.subtitle, room, 11), 11, _MUTED),
            label(self.right - 12, head - 9, card.time, 11, _INK, "end", bold=True),
            *(_member(each, self.left + 12, head + 27 + MEMBER * k, room) for k, each in enumerate(card.members)),
            "" if card.share is None else box(self.left + 12, bottom - 6.5, room, 3, 1.5, "#fff"),
            box(self.left + 12, bottom - 6.5, max(room * card.share, 2), 3, 1.5, _HEAT) if card.share else "",
        )


def _legend(layout: Layout, width: float) -> tuple[list[str], float]:
    """Only what the picture has. Also gives its height."""
    cards = layout.cards
    kinds = {thing.kind for c in cards for thing in (*c.inputs, *c.outputs, *c.downloads.values())}
    kinds |= {card.kind for card in cards} | {member.kind or "" for card in cards for member in card.members}
    keys = [(kind, colours, 3 if kind in _CARDS else 5.5, 11) for kind, colours in (_CARDS | _CHIPS).items()]
    keys = [key for key in keys if key[0] in kinds]
    keys += [("time, against the longest step", (_HEAT, _HEAT), 1, 2)] * any(card.share for card in cards)
    shapes, x, y = [], 0.0, 8.0
    for kind, colours, radius, height in keys:
        if x and x + measure(kind, 10) + 20 > width:
            x, y = 0, y + 18
        shapes += [box(x, y - height / 2, 17, height, radius, *colours), label(x + 22, y, kind, 10, _MUTED)]
        x += measure(kind, 10) + 31
    return shapes, y + 6


def draw(sections: Sequence[Section], title: str, columns: int | None, most_columns: int) -> str:
    layout = Layout(sections)
    cuts = layout.cuts(columns or min(layout.columns(_Column(layout, 0, layout.height).width), most_columns))
    margin = 14 * (len(cuts) > 2)  # for what leads from one column to the next
    parts, x, height = [], float(_MARGIN), 0.0
    for top, bottom in itertools.pairwise(cuts):
        column = _Column(layout, top, bottom)
        place = f"translate({x:.1f} {_MARGIN - 8 + margin - top:.1f})"
        parts.append(element("g", "\n".join(filter(None, column.shapes())), transform=place))
        x, height = x + column.width + 44, max(height, bottom - top + _MARGIN - 8 + 2.5 * margin)
    width = round(x - 44 + _MARGIN)
    legend, below = _legend(layout, width - 2 * _MARGIN)
    parts.append(element("g", "".join(legend), transform=f"translate({_MARGIN} {height:.1f})"))
    height = round(height + below + _MARGIN - 6)
    panel = box(0.5, 0.5, width - 1, height - 1, 12, "#fff", _EDGE)
    return element(
        "svg",
        "\n".join(["", element("title", markup(title)), panel, *parts, ""]),
        xmlns="http://www.w3.org/2000/svg",
        width=width,
        height=height,
        viewBox=f"0 0 {width} {height}",
        font_family=FONTS,
        role="img",
    )
