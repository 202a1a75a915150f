"""Runs the CUDA kernels' traced code in NumPy, all threads in lockstep, so that CI checks their results with no GPU.

It fails on an access that is misaligned or outside the kernel's buffers, and on a wait that would never end.
It cannot see races: the tests on a real GPU do that.
"""

import contextlib
import ctypes
import operator

import numpy as np

from dnnops.gpu import backend, cublas, emitter
from dnnops.gpu.ptx import Address, Register
from dnnops.gpu.schedule import Gpu, Repeat
from dnnops.gpu.threads import BLOCK, WARP
from dnnops.kernels.signature import Signature, word
from dnnops.planner.dtypes import bfloat16
from dnnops.planner.tensor import Tensor

H100 = Gpu("simulated", 90, 132, 227 << 10, 3_000_000)
PEER_SHIFT = 24  # a cluster address holds its block's rank, plus one, above these bits
HOST = np.ctypeslib.as_array(ctypes.cast(4096, ctypes.POINTER(ctypes.c_uint8 * (1 << 47))).contents)


def unsigned(values):
    return values.view(f"u{values.itemsize}")


def from_half(bits, name):
    return (
        bits.view(np.float16).astype(np.float32) if name == "f16" else (bits.astype(np.uint32) << 16).view(np.float32)
    )


def to_half(values, name):
    return values.astype(np.float16).view(np.uint16) if name == "f16" else bfloat16.encode(values)


ARITHMETIC = {
    "below": lambda a, b: unsigned(a) < unsigned(b),
    "floordiv": lambda a, b: (unsigned(a) // unsigned(b)).view(a.dtype),
    "mod": lambda a, b: (unsigned(a) % unsigned(b)).view(a.dtype),
    "and": operator.and_,
    "or": operator.or_,
}
FUNCTIONS = {
    "max": np.maximum,
    "min": np.minimum,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "div": np.divide,
    "rcp": np.reciprocal,
    "ex2": np.exp2,
    "lg2": np.log2,
    "popc": np.bitwise_count,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "fma": lambda a, b, c: a.astype(np.float64 if a.dtype == np.float32 else np.longdouble) * b + c,
    "mul": lambda a, b: a.astype(np.uint64) * b >> 32,
}


class Recorder:
    """A `Generator` that records each operation as a function of the running `Grid`."""

    def __init__(self):
        self.block, self.count = [], 0

    def record(self, function, *operands):
        self.count += 1
        handle = self.count
        self.block.append(
            lambda grid: grid.registers.__setitem__(handle, function(grid, *map(grid.registers.get, operands)))
        )
        return handle

    def constant(self, number, dtype):
        value = np.array(number).astype(dtype.name)
        return self.record(lambda grid: np.broadcast_to(value, grid.active.shape))

    def apply(self, name, dtype, *operands):
        function = ARITHMETIC.get(name) or getattr(operator, name)
        return self.record(lambda grid, *values: function(*(value.view(dtype.name) for value in values)), *operands)

    def select(self, condition, chosen, otherwise):
        return self.record(lambda grid, flag, a, b: np.where(flag, a, b.view(a.dtype)), condition, chosen, otherwise)

    def convert(self, handle, source, target):
        return self.record(lambda grid, value: value.view(source.name).astype(target.name), handle)

    def reinterpret(self, handle, target):
        return self.record(lambda grid, value: value.view(target.name), handle)

    def shared_memory(self):
        return self.record(lambda grid: np.zeros(grid.active.shape, np.int32))

    def instruction(self, instruction):
        results = self.record(lambda grid: grid.execute(instruction))
        return [self.record(lambda grid, values, n=n: values[n], results) for n in range(len(instruction.results))]

    def variable(self, dtype):
        slot = object()

        def write(grid, value):
            old = grid.registers.get(slot, value.view(dtype.name))
            grid.registers[slot] = np.where(grid.active, value.view(dtype.name), old)

        return lambda: self.record(lambda grid, value: value, slot), lambda handle: self.record(write, handle)

    @contextlib.contextmanager
    def nested(self):
        outer, self.block = self.block, []
        yield self.block
        self.block = outer

    @contextlib.contextmanager
    def loop(self, start, stop, step, unroll):
        index = object()
        with self.nested() as body:
            yield index

        def run(grid, *bounds):
            mask, (at, end, stride) = grid.active, (bound.view(f"i{bound.itemsize}") for bound in bounds)
            while (mask := mask & (at < end)).any():
                grid.registers[index] = at
                grid.run(body, mask)
                at = at + stride

        self.record(run, start, stop, step)

    @contextlib.contextmanager
    def branch(self, condition):
        with self.nested() as body:
            yield
        self.record(lambda grid, flag: grid.run(body, grid.active & flag), condition)

    def spin(self, is_done):
        def check(grid, done):
            assert done[grid.active].all(), "a thread would wait for ever"

        self.record(check, is_done())


class Grid:
    def __init__(self, launch, spans):
        self.launch, self.spans, self.registers = launch, spans, {}
        self.block, self.thread = np.divmod(np.arange(launch.blocks * BLOCK), BLOCK)
        self.active = np.ones(len(self.block), bool)
        self.shared = np.full(launch.blocks * launch.shared_bytes, 0xFF, np.uint8)

    def run(self, body, mask):
        if mask.any():
            outer, self.active = self.active, mask
            for operation in body:
                operation(self)
            self.active = outer

    def value(self, operand):
        if isinstance(operand, Register):
            return self.registers[operand.handle].view(operand.dtype.name)
        if isinstance(operand, Address):
            return self.value(operand.base).astype(np.int64) + operand.displacement
        return list(map(self.value, operand)) if isinstance(operand, list) else operand

    def cells(self, is_shared, addresses, size, mask):
        """The memory, and the bytes in it that the threads in `mask` name."""
        addresses, block = addresses[mask], self.block[mask]
        assert not (addresses % size).any(), "misaligned access"
        if is_shared:
            peer, addresses = np.divmod(addresses, 1 << PEER_SHIFT)
            assert (peer >= 0).all() and (peer <= self.launch.cluster).all(), "no such block in the cluster"
            assert (addresses + size <= self.launch.shared_bytes).all(), "access outside shared memory"
            block = np.where(peer, block - block % max(self.launch.cluster, 1) + peer - 1, block)
            return self.shared, (block * self.launch.shared_bytes + addresses)[:, None] + np.arange(size)
        inside = [(addresses >= low) & (addresses + size <= high) for low, high in self.spans]
        assert np.any(inside, axis=0).all(), "access outside the kernel's buffers"
        return HOST, (addresses - 4096)[:, None] + np.arange(size)

    def count(self, is_shared, addresses, amounts, mask):
        memory, cells = self.cells(is_shared, addresses, 4, mask)
        for place, amount in zip(cells[:, 0], np.broadcast_to(amounts, mask.shape)[mask], strict=True):
            memory[place : place + 4].view(np.int32)[0] += amount

    def execute(self, instruction):
        name, *modifiers = instruction.opcode.split(".")
        operands = self.value(list(instruction.operands))
        mask = self.active & (self.value(instruction.predicate) if instruction.predicate else True)
        if name in FUNCTIONS:
            results = [(np.fmax if name == "max" and "NaN" not in modifiers else FUNCTIONS[name])(*operands)]
        elif name in ("ld", "st", "wgmma"):
            results = getattr(self, name)(instruction, modifiers, mask, *operands)
        else:
            results = getattr(self, name)(modifiers, mask, *operands)
        return [result.astype(dtype.name) for result, dtype in zip(results or (), instruction.results, strict=True)]

    def ld(self, instruction, modifiers, mask, addresses):
        size, count = int(modifiers[-1][1:]) // 8, len(instruction.results)
        memory, cells = self.cells("shared" in modifiers, addresses, size * count, mask)
        results = np.full((len(mask), count), instruction.default, f"u{size}")
        results[mask] = memory[cells].view(f"u{size}")
        return list(results.T)

    def st(self, instruction, modifiers, mask, addresses, words, barrier=None):
        size = int(modifiers[-1][1:]) // 8
        memory, cells = self.cells("global" not in modifiers, addresses, size * len(words), mask)
        memory[cells] = np.stack([unsigned(word)[mask].astype(f"u{size}") for word in words], axis=1).view(np.uint8)
        if barrier is not None:
            self.count(True, barrier, -size * len(words), mask)

    def cp(self, modifiers, mask, target=None, source=None, size=None, ignored=False):
        if size:
            self.shared[self.cells(True, target, size, mask)[1]] = 0
            mask = mask & ~np.asarray(ignored)
            self.shared[self.cells(True, target, size, mask)[1]] = HOST[self.cells(False, source, size, mask)[1]]

    def prefetch(self, modifiers, mask, addresses):
        self.cells(False, addresses, 1, mask)

    def dp4a(self, modifiers, mask, left, right, addend):
        left, right = (
            np.ascontiguousarray(side).view(kind).reshape(-1, 4) for side, kind in ((left, "u1"), (right, "i1"))
        )
        return [addend + (left.astype(np.int32) * right).sum(axis=1)]

    def mov(self, modifiers, mask, name):
        return [{"%tid.x": self.thread, "%ctaid.x": self.block}[name]]

    def cvt(self, modifiers, mask, *values):
        if modifiers[0] == "rni":
            return [np.rint(values[0])]
        if modifiers[0] == "f32":
            return [from_half(values[0], "f16")]
        halves = [to_half(value, modifiers[1].removesuffix("x2")).astype(np.uint32) for value in values[::-1]]
        return [sum(half << 16 * place for place, half in enumerate(halves))]

    def whole(self, mask, size):
        groups = mask.reshape(-1, size)
        assert (groups.all(axis=1) == groups.any(axis=1)).all(), "only some threads reach a collective instruction"

    def bar(self, modifiers, mask, *operands):
        self.whole(mask, BLOCK)
        return [operands[1].reshape(-1, BLOCK).any(axis=1).repeat(BLOCK)] if "red" in modifiers else []

    barrier = fence = bar

    def shfl(self, modifiers, mask, values, lane, *_):
        self.whole(mask, WARP)
        threads = np.arange(len(mask))
        return [values[threads ^ lane if "bfly" in modifiers else threads // WARP * WARP + lane % WARP]]

    def mapa(self, modifiers, mask, addresses, peer):
        return [addresses + (peer + 1 << PEER_SHIFT)]

    def red(self, modifiers, mask, addresses, amount):
        self.count(False, addresses, amount, mask)

    def mbarrier(self, modifiers, mask, *operands):
        """The barrier's first word counts the bytes still expected, and its second the phases begun."""
        if modifiers[0] == "init":
            self.shared[self.cells(True, operands[0], 8, mask)[1]] = 0
        elif modifiers[0] == "arrive":
            self.count(True, operands[1], operands[2], mask)
            self.count(True, operands[1] + 4, 1, mask)
        else:
            pending, phases = self.shared[self.cells(True, operands[0], 8, np.ones_like(mask))[1]].view(np.int32).T
            return [(pending == 0) & (phases % 2 != operands[1])]

    def mma(self, modifiers, mask, left, right, addend):
        """The fragment layouts of m16n8k16, as the PTX manual gives them: lane = 4 * group + position."""
        self.whole(mask, WARP)
        right = np.concatenate([fragment(register, modifiers[-2]) for register in right], axis=2)
        return added(addend, left_fragments(left, modifiers[-2]) @ right.swapaxes(1, 2))

    def ldmatrix(self, modifiers, mask, addresses):
        self.whole(mask, WARP)
        rows = np.zeros((len(mask), 8), np.uint16)
        rows[mask] = self.shared[self.cells(True, addresses, 16, mask)[1]].view(np.uint16)
        squares = rows.reshape(-1, 4, 8, 8).swapaxes(2, 3 if "trans" in modifiers else 2)
        return [np.ascontiguousarray(squares[:, n]).view(np.uint32).reshape(-1) for n in range(4)]

    def described(self, descriptors, mask, shape, name):
        """Each warpgroup's matrix of 128-byte rows, in the 128-byte swizzle mode."""
        descriptors = np.where(mask, descriptors, descriptors[mask][0]).astype(np.uint64)[::128, None, None]
        assert (descriptors >> 16 == 64 | 64 << 16 | 1 << 46).all(), "the descriptor has other strides"
        cells = (
            (descriptors & 0x3FFF).astype(np.int64) * 16 + np.arange(shape[0])[:, None] * 128 + np.arange(shape[1]) * 2
        )
        assert (cells < self.launch.shared_bytes).all(), "access outside shared memory"
        cells = self.block[::128, None, None] * self.launch.shared_bytes + (cells ^ cells >> 3 & 0x70)
        return from_half(self.shared.view(np.uint16)[cells // 2], name)

    def wgmma(self, instruction, modifiers, mask, left=None, right=None, keeps=1, *options):
        self.whole(mask, 4 * WARP)
        sums, name = self.value(list(instruction.updates)), modifiers[-1]
        if modifiers[0] != "mma_async":
            return sums
        count = len(instruction.results)
        if isinstance(left, list):
            left = left_fragments(left, name).reshape(-1, 64, 16)
        else:
            left = self.described(left, mask, (64, 16), name)
        right = self.described(right, mask, (16, 2 * count) if options[-1] else (2 * count, 16), name)
        product = left @ (right if options[-1] else right.swapaxes(1, 2))
        return added(sums if keeps else [0] * count, product.reshape(-1, 16, 2 * count))


def fragment(register, name):
    """As [warp, group, position * 2]."""
    return from_half(np.ascontiguousarray(register).view(np.uint16), name).reshape(-1, 8, 8)


def left_fragments(registers, name):
    a0, a1, a2, a3 = (fragment(register, name) for register in registers)
    return np.block([[a0, a2], [a1, a3]])


def added(sums, product):
    """Each register of `sums`, plus its cell of the warp's 16 rows."""
    return [
        total + product[:, n // 2 % 2 * 8 :, n // 4 * 8 :][:, :8, n % 2 : 8 : 2].reshape(-1)
        for n, total in enumerate(sums)
    ]


def matrix(tensor, addresses):
    kind = np.dtype("uint16" if tensor.dtype.name == "bfloat16" else tensor.dtype.name)
    start = addresses[tensor.slot] + tensor.offset - 4096
    return np.ndarray(tensor.shape, kind, HOST, start, [stride * kind.itemsize for stride in tensor.strides])


class Simulator:
    name = identity = "simulated"
    grain = H100.grain

    def __init__(self, gpu=H100):
        self.gpu, self.kernels = gpu, {}

    def candidates(self, job):
        return backend.CANDIDATES[type(job)](self.gpu, job)

    def precompile(self, plan):
        pass

    def allocate(self, size):
        return self.upload(np.full(size, 0xFF, np.uint8))

    def upload(self, array):
        array = np.array(array, order="C")
        return array.ctypes.data, array

    def synchronize(self, stream):
        pass

    def bind(self, plan):
        def run(stream, *addresses, owners=plan.owners):
            with np.errstate(all="ignore"):
                for place, step in enumerate(plan.steps):
                    if isinstance(step.schedule, Repeat):
                        for turn in range(1, step.schedule.turns):
                            for earlier in plan.steps[place - step.schedule.steps : place]:
                                self.execute(earlier, addresses, turn)
                    else:
                        self.execute(step, addresses, 0)

        return run

    def execute(self, step, addresses, turn):
        if isinstance(step.schedule, cublas.Product):
            out, *operands = (matrix(tensor, addresses) for tensor in step.schedule[:4] if tensor)
            left, right, *addend = (
                from_half(m, "bf16") if m.dtype == np.uint16 else m.astype(np.float64) for m in operands
            )
            result = left @ right.mT + sum(addend)
            out[...] = bfloat16.encode(result) if out.dtype == np.uint16 else result
            return
        signature, words, spans = Signature(step), [turn], []
        for value in signature.values:
            if isinstance(value, Tensor):
                words.append(addresses[value.slot] + value.offset)
                spans.append([addresses[value.slot] + value.offset + edge for edge in value.span])
            else:
                words.append(word(value))
        if signature.key not in self.kernels:
            recorder = Recorder()
            emitter.trace(signature, recorder, range(-1, -1 - len(words), -1), self.gpu.capability)
            self.kernels[signature.key] = recorder.block
        assert step.schedule.shared_bytes <= self.gpu.shared_bytes
        grid = Grid(step.schedule, spans)
        grid.registers = {-1 - n: np.broadcast_to(np.int64(value), grid.active.shape) for n, value in enumerate(words)}
        grid.run(self.kernels[signature.key], grid.active)


BACKEND = Simulator()
