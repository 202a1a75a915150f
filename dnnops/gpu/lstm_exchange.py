"""How the blocks of a team give each other the new h, once a step."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any, NamedTuple

from dnnops.gpu.emitter import Place, joined
from dnnops.gpu.threads import BLOCK, WARP, from_lane, ptx, spin, synchronize, thread_emitter, thread_index
from dnnops.kernels.language import Number, Pointer, Value, in_pairs, loop, maximum, minimum
from dnnops.planner.dtypes import boolean, int32, uint32
from dnnops.planner.tensor import ALIGNMENT

EMPTY = 0xFFFFFFFF
POLLS = 4  # loads in flight


class Crew(NamedTuple):
    """The teams of one launch."""

    blocks: Number  # in a team
    first_team: Number
    directions: Number
    rows: Number  # sequences for each team
    capacity: Number  # the same, rounded up to whole products
    mailbox: Any  # [team, step, row, unit], for teams that span the grid


class Board(NamedTuple):
    """A block's copy of h, in shared memory. Steps alternate between its sides, so a fast writer harms no reader."""

    start: Pointer
    pitch: int
    capacity: Number
    rows: Number
    units: int  # that each block writes
    depth: int

    def side(self, turn: Number) -> Pointer:
        return self.start + turn % 2 * self.capacity * self.pitch

    @property
    def run(self) -> int:
        return ALIGNMENT // self.start.dtype.size


def words(pointer: Pointer) -> list[Value]:
    """16 bytes, as they are."""
    return ptx(f"ld.{pointer.memory}.v4.b32", pointer, results=[uint32] * 4)


class WithinBlock:
    def __init__(self, crew: Crew, team: Number, board: Board, barriers: Pointer) -> None:
        self.crew, self.team, self.board, self.barriers = crew, team, board, barriers
        self.is_leader = thread_index() == 0

    def start(self) -> None:
        synchronize()

    def expect(self, turn: Number) -> None:
        pass

    def send(self, turn: Number, row: Number, unit: Number, h: Value, exists: Number) -> None:
        (self.board.side(turn + 1) + (row * self.board.pitch + unit)).store(h, exists)

    def receive(self, turn: Number) -> None:
        synchronize()

    def _word(self, h: Value) -> Value:
        """`h` as it is stored. A half type shares the word with the next thread's."""
        values = h if self.board.run == 4 else joined([h, from_lane(h, thread_index() % WARP | 1)])
        return thread_emitter().pack(values, self.board.start.dtype).view(uint32)

    def _gathered(self, h: Value) -> tuple[list[Value], Number]:
        """The 16 bytes of h that this thread's neighbours hold between them, and its own place among those."""
        word, lane, run = self._word(h), thread_index() % WARP, self.board.run
        return [from_lane(word, lane - lane % run + n * run // 4) for n in range(4)], lane % run


class WithinCluster(WithinBlock):
    """Writes go straight into each peer's shared memory, and count down a barrier there as they land."""

    def start(self) -> None:
        for side in (0, 1):
            ptx("mbarrier.init.shared::cta.b64", self._barrier(side), 1, where=self.is_leader)
        ptx("fence.mbarrier_init.release.cluster")
        ptx("barrier.cluster.arrive")
        ptx("barrier.cluster.wait")

    def _barrier(self, turn: Number) -> Pointer:
        return self.barriers + turn % 2 * 2

    def expect(self, turn: Number) -> None:
        size = (self.board.rows * self.crew.blocks * self.board.units * self.board.start.dtype.size).to(int32)
        ptx("mbarrier.arrive.expect_tx.shared::cta.b64", "_", self._barrier(turn), size, where=self.is_leader)

    def send(self, turn: Number, row: Number, unit: Number, h: Value, exists: Number) -> None:
        data, place = self._gathered(h)
        targets = self.board.side(turn + 1) + (row * self.board.pitch + unit - place), self._barrier(turn)
        for peer in loop(place, self.crew.blocks, self.board.run):
            target, barrier = (_in_peer(pointer, peer) for pointer in targets)
            ptx(
                "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32", target, data, barrier, where=exists
            )

    def receive(self, turn: Number) -> None:
        synchronize()  # the next step overwrites the partial sums. This wait hides in the time that h takes to arrive
        phase, wait = (turn // 2 % 2).to(int32), "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64"
        spin(lambda: ptx(wait, self._barrier(turn), phase, results=[boolean])[0])


def _in_peer(pointer: Pointer, peer: Value) -> Pointer:
    base, offset, constant = pointer.handle
    local = (base + (offset + constant) * pointer.dtype.size).to(int32)
    return replace(
        pointer, handle=Place(ptx("mapa.shared::cluster.u32", local, peer.to(int32), results=[int32], pure=True)[0])
    )


class AcrossGrid(WithinBlock):
    """Through a mailbox in global memory, which has a fresh slot for each step and starts out EMPTY.

    Each word shows by itself that it has arrived, so no flag or fence is needed. A cooperative launch keeps every
    block resident, so waiting cannot deadlock.
    """

    def _mailbox(self, turn: Number) -> Pointer:
        return self.crew.mailbox.at(self.team, turn)

    def send(self, turn: Number, row: Number, unit: Number, h: Value, exists: Number) -> None:
        word = minimum(self._word(h), EMPTY - 1)  # EMPTY is a NaN, and so is this
        mask = exists & (True if self.board.run == 4 else unit % 2 == 0)
        ptx("st.relaxed.gpu.global.b32", self._mailbox(turn) + (row * self.board.depth + unit), [word], where=mask)

    def receive(self, turn: Number) -> None:
        board, stride = self.board, BLOCK * self.board.run

        def fetch(first: Number) -> Value:
            places = [(cell // board.depth, cell % board.depth) for cell in (first + n * stride for n in range(POLLS))]
            masks = [(row < board.rows) & (unit < self.crew.blocks * board.units) for row, unit in places]
            source = self._mailbox(turn) + first
            runs = [
                ptx("ld.relaxed.gpu.global.v4.b32", source + n * stride, results=[uint32] * 4, where=mask)
                for n, mask in enumerate(masks)
            ]
            for (row, unit), run, mask in zip(places, runs, masks, strict=True):
                ptx("st.shared.v4.b32", board.side(turn + 1) + (row * board.pitch + unit), run, where=mask)
            return in_pairs(maximum, [word for run in runs for word in run]) != EMPTY

        for first in loop(thread_index() * board.run, board.rows * board.depth, POLLS * stride):
            spin(functools.partial(fetch, first))
        synchronize()


KINDS = {"block": WithinBlock, "cluster": WithinCluster, "grid": AcrossGrid}
