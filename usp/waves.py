"""One ring rank's schedule: the K/V rows that it sends and receives in each wave, and its kernel calls."""

from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

from usp.calls import Block, Call, Form, Mask, blocks, make_calls, unwritten
from usp.layout import Held, Piece, Placement, even_cuts, union


@dataclass(frozen=True)
class Pattern:
    """Who attends to whom: queries and keys of the same documents, and a mask."""

    queries: Placement
    keys: Placement
    mask: Mask

    def offset(self, doc: int) -> int:
        return self.keys.lengths[doc] - self.queries.lengths[doc]

    def seen(self, piece: Piece) -> Piece:
        return self.mask.keys(piece, self.offset(piece.doc), self.keys.lengths[piece.doc])

    @cached_property
    def areas(self) -> list[int]:
        """The unmasked pairs of each ring rank."""
        return [
            sum(self.mask.area(piece, self.offset(piece.doc), self.keys.lengths[piece.doc]) for piece in pieces)
            for pieces in self.queries.pieces
        ]

    def missing(self, r: int, wanted: list[Piece]) -> int:
        """The number of `wanted` keys that ring rank `r` does not hold."""
        return sum(piece.size for piece in wanted) - sum(held.piece.size for held in self.keys.parts(r, wanted))

    @cached_property
    def needs(self) -> list[list[Piece]]:
        """The keys that each ring rank's queries see, for the pieces that see beyond the rank."""
        return [
            union([seen for seen in map(self.seen, pieces) if self.missing(r, [seen])])
            for r, pieces in enumerate(self.queries.pieces)
        ]

    @cached_property
    def remote_rows(self) -> list[int]:
        """The K/V rows that each ring rank receives."""
        return [self.missing(r, needs) for r, needs in enumerate(self.needs)]


class Transfer(NamedTuple):
    peer: int
    rows: slice


class Move(NamedTuple):
    """`size` rows that start at `local` in a rank's K/V, and at `staged` in a wave's buffer."""

    local: int
    staged: int
    size: int


@dataclass(frozen=True)
class Wave:
    """Some ring steps, whose K/V rows land in one buffer in the order of their documents.

    Their gradients go back from a buffer of the same rows, and those that the peers return land in an inbox.
    """

    rows: int
    own: tuple[Move, ...]  # the rank's rows among them, if the schedule has no outbox
    sends: tuple[Transfer, ...]
    receives: tuple[Transfer, ...]
    calls: tuple[Call, ...]
    unwritten: tuple[slice, ...]
    kept: tuple[Move, ...]  # the gradients of the rank's own rows, which join the inbox to be rounded with the rest
    inbox_rows: int
    returns: tuple[Transfer, ...]
    collect: tuple[Move, ...]  # from the inbox


@dataclass(frozen=True)
class RingSchedule:
    local: tuple[Call, ...]  # on the rank's own K/V, while the first wave travels
    unwritten: tuple[slice, ...]
    outbox: tuple[Move, ...]  # the rows that all waves send from, where local keys come first
    waves: tuple[Wave, ...]
    merges: bool  # some query is not in exactly one call
    lookahead: int  # the waves that travel while one is attended to: 1, or 0 if no ring rank has traffic

    @property
    def outbox_rows(self) -> int:
        return sum(move.size for move in self.outbox)


def wave_steps(size: int, waves: int) -> list[range]:
    """The steps of each wave, on a ring of `size` ranks."""
    return [range(a + 1, b + 1) for a, b in pairwise(even_cuts(size - 1, waves))]


def ring_schedule(
    pattern: Pattern, r: int, form: Form, waves: int, local_first: bool, sample: slice = slice(None)
) -> RingSchedule:
    """Step s brings rows from rank r - s, and the steps are spread over `waves` waves.

    With `local_first`, queries attend to the rank's own keys apart from the rest, at the price of a merge.
    The planner builds only a `sample` of a long ring's waves.
    """
    assert local_first or waves == 1
    keys, size = pattern.keys, pattern.keys.grid.ring
    found: list[Block] = []
    waiting: list[Held] = []
    for held in pattern.queries.held(r):
        seen = [pattern.seen(held.piece)]
        if remote := pattern.missing(r, seen):
            waiting.append(held)
        if local_first or not remote:
            found += _attend(pattern, held, keys.parts(r, seen), form)
    local = make_calls(found, pattern.mask, form)
    outgoing = {steps: _outgoing(pattern, r, steps) for steps in wave_steps(size, waves)[sample]}
    outbox = _Rows([part for sent in outgoing.values() for _, (part, _) in sent]) if local_first else None
    made = tuple(_wave(pattern, r, form, steps, waiting, sent, outbox) for steps, sent in outgoing.items())
    packed = outbox.moves(keys.parts(r, outbox.pieces)) if outbox else ()
    spans = sorted((call.q.start, call.q.stop) for calls in (local, *(wave.calls for wave in made)) for call in calls)
    merges = [0, *(stop for _, stop in spans)] != [*(start for start, _ in spans), pattern.queries.rows[r]]
    unseen = unwritten(local, [slice(0, keys.rows[r])])
    return RingSchedule(local, unseen, packed, made, merges, int(any(pattern.needs)))


def _attend(pattern: Pattern, queries: Held, keys: list[Held], form: Form) -> list[Block]:
    doc, start, stop = queries.piece
    positions = range(start + pattern.offset(doc), stop + pattern.offset(doc))
    return [
        block
        for piece, row in keys
        if piece.doc == doc
        for block in blocks(positions, queries.row, range(piece.start, piece.stop), row, pattern.mask, form)
    ]


class _Rows:
    """A buffer that holds some pieces once each, in the order of their documents."""

    def __init__(self, pieces: list[Piece]) -> None:
        self.pieces = union(pieces)
        *self.starts, self.size = accumulate((piece.size for piece in self.pieces), initial=0)

    def of(self, part: Piece) -> slice:
        i = bisect_right(self.pieces, (part.doc, part.start), key=lambda piece: piece[:2]) - 1
        start = self.starts[i] + part.start - self.pieces[i].start
        return slice(start, start + part.size)

    def moves(self, own: list[Held]) -> tuple[Move, ...]:
        return tuple(Move(row, self.of(part).start, part.size) for part, row in own)


def _outgoing(pattern: Pattern, r: int, steps: range) -> list[tuple[int, Held]]:
    targets = [(r + step) % pattern.keys.grid.ring for step in steps]
    return [(peer, held) for peer in targets for held in pattern.keys.parts(r, pattern.needs[peer])]


def _wave(
    pattern: Pattern,
    r: int,
    form: Form,
    steps: range,
    waiting: list[Held],
    outgoing: list[tuple[int, Held]],
    outbox: _Rows | None,
) -> Wave:
    keys, needs = pattern.keys, pattern.needs[r]
    sources = [(r - step) % keys.grid.ring for step in steps]
    incoming = [(peer, part) for peer in sources for part, _ in keys.parts(peer, needs)]
    read = [] if outbox else keys.parts(r, needs)
    own = [] if outbox else keys.parts(r, union([part for part, _ in read] + [part for _, (part, _) in outgoing]))
    rows = _Rows([part for _, part in incoming] + [part for part, _ in own])

    runs = union([part for _, part in incoming] + [part for part, _ in read])
    readable = [Held(run, rows.of(run).start) for run in runs]
    found = [block for held in waiting for block in _attend(pattern, held, readable, form)]
    calls = make_calls(found, pattern.mask, form)
    summed = [held for _, held in outgoing] + read
    inbox = list(accumulate((part.size for part, _ in summed), initial=0))
    return Wave(
        rows=rows.size,
        own=rows.moves(own),
        sends=tuple(Transfer(peer, (outbox or rows).of(part)) for peer, (part, _) in outgoing),
        receives=tuple(Transfer(peer, rows.of(part)) for peer, part in incoming),
        calls=calls,
        unwritten=unwritten(calls, [call.k for call in calls]),
        kept=tuple(Move(rows.of(part).start, inbox[i], part.size) for i, (part, _) in enumerate(read, len(outgoing))),
        inbox_rows=inbox[-1],
        returns=tuple(Transfer(peer, slice(inbox[i], inbox[i + 1])) for i, (peer, _) in enumerate(outgoing)),
        collect=tuple(Move(row, inbox[i], part.size) for i, (part, row) in enumerate(summed)),
    )
