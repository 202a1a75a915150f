"""How the blocks of a team give each other the new h, once a step."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from dnnops.gpu.emitter import Place, joined
from dnnops.gpu.threads import BLOCK, WARP, from_lane, ptx, spin, synchronize, thread_emitter, thread_index
from dnnops.kernels.language import Number, Pointer, Value, loop, when
from dnnops.planner.dtypes import boolean, int32, uint32
from dnnops.planner.tensor import ALIGNMENT


class Crew(NamedTuple):
    """The teams of one launch."""

    blocks: Number  # in a team
    first_team: Number
    directions: Number
    rows: Number  # sequences for each team
    capacity: Number  # the same, rounded up to whole products
    mailbox: Any  # [team, step parity, row, unit] and [team, WARP], for teams that span the grid
    counters: Any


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

    def _gathered(self, h: Value) -> tuple[list[Value], Number]:
        """The 16 bytes of h that this thread's neighbours hold between them, and its own place among those."""
        dtype, lane, run = self.board.start.dtype, thread_index() % WARP, self.board.run
        word = thread_emitter().pack(h if run == 4 else joined([h, from_lane(h, lane | 1)]), dtype)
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
            ptx("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32", target, data, barrier, where=exists)

    def receive(self, turn: Number) -> None:
        phase = (turn // 2 % 2).to(int32)
        spin(lambda: ptx("mbarrier.try_wait.parity.shared::cta.b64", self._barrier(turn), phase, results=[boolean])[0])


def _in_peer(pointer: Pointer, peer: Value) -> Pointer:
    base, offset, constant = pointer.handle
    local = (base + (offset + constant) * pointer.dtype.size).to(int32)
    return replace(pointer, handle=Place(ptx("mapa.shared::cluster.u32", local, peer.to(int32), results=[int32], pure=True)[0]))


class AcrossGrid(WithinBlock):
    """Through global memory. A cooperative launch keeps every block resident, so waiting cannot deadlock."""

    def _mailbox(self, turn: Number) -> Pointer:
        return self.crew.mailbox + (2 * self.team + turn % 2) * self.crew.rows * self.board.depth

    def send(self, turn: Number, row: Number, unit: Number, h: Value, exists: Number) -> None:
        (self._mailbox(turn) + (row * self.board.depth + unit)).store(h, exists)

    def receive(self, turn: Number) -> None:
        board, counter = self.board, self.crew.counters + self.team * WARP
        synchronize()
        with when(self.is_leader):
            ptx("red.release.gpu.global.add.u32", counter, 1)
            goal = ((turn + 1) * self.crew.blocks).to(int32)
            spin(lambda: ptx("ld.acquire.gpu.global.b32", counter, results=[int32])[0] - goal >= 0)
        synchronize()
        for cell in loop(thread_index() * board.run, board.rows * board.depth, BLOCK * board.run):
            row, unit = cell // board.depth, cell % board.depth
            target, is_sent = board.side(turn + 1) + (row * board.pitch + unit), unit < self.crew.blocks * board.units
            ptx("cp.async.cg.shared.global", target, self._mailbox(turn) + cell, 16, where=is_sent)
        ptx("cp.async.wait_all")
        synchronize()


KINDS = {"block": WithinBlock, "cluster": WithinCluster, "grid": AcrossGrid}
