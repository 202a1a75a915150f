"""Memory order: one description for plain, channels-last and blocked data."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

Blocks = tuple[tuple[int, int], ...]  # (axis, size), the last one fastest

CLDNN_TAGS = {
    "bfyx": "abcd",
    "byxf": "acdb",
    "yxfb": "cdba",
    "byxf_af32": "acdB32b",
    "b_fs_yx_fsv4": "aBcd4b",
    "fs_bs_yx_bsv4_fsv32": "BAcd4a32b",
}
# oneDNN's letters in logical order: generic, activations, weights, grouped weights, sequences.
ALPHABETS = ("abcdefghijkl", "ncdhw", "oidhw", "goidhw", "tnc")
LARGEST_BLOCK = 1 << 16


def ceil_div(dividend: int, divisor: int) -> int:
    return (dividend + (divisor - 1)) // divisor


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


@dataclass(frozen=True, repr=False)
class Layout:
    """Logical axes from outermost to innermost, then the inner blocks that some of them are cut into."""

    order: tuple[int, ...]
    blocks: Blocks = ()

    @classmethod
    def plain(cls, rank: int) -> Layout:
        return cls(tuple(range(rank)))

    @classmethod
    def channels_last(cls, rank: int) -> Layout:
        return cls((0, *range(2, rank), 1))

    @classmethod
    def parse(cls, name: str) -> Layout:
        """Read a oneDNN tag ("nhwc", "nChw16c", "ABcd16b16a") or a clDNN name ("byxf_af32")."""
        if not isinstance(name, str):
            raise TypeError(f"layout must be a string such as 'nhwc' or 'nChw16c', got {name!r}")
        match = re.fullmatch(r"([a-zA-Z]+)((?:[1-9][0-9]{0,5}[a-z])*)", CLDNN_TAGS.get(name, name))
        if match:
            outer, inner = match[1], re.findall(r"([0-9]+)([a-z])", match[2])
            capitals = {letter.lower() for letter in outer if letter.isupper()}
            for alphabet in ALPHABETS:
                letters = _letters(alphabet, len(outer))
                if sorted(letters) == sorted(outer.lower()) and capitals == {letter for _, letter in inner}:
                    blocks = tuple((letters.index(letter), int(size)) for size, letter in inner)
                    if math.prod(size for _, size in blocks) > LARGEST_BLOCK:
                        raise ValueError(f"layout {name!r} has blocks of more than {LARGEST_BLOCK} elements")
                    return cls(tuple(letters.index(letter) for letter in outer.lower()), blocks)
        raise ValueError(
            f"layout must be a oneDNN tag such as 'nhwc', 'nChw16c' or 'ABcd16b16a', "
            f"or one of {', '.join(CLDNN_TAGS)}; got {name!r}"
        )

    def __repr__(self) -> str:
        rank = len(self.order)
        letters = _letters("ncdhw", rank) if 3 <= rank <= 5 else [chr(ord("a") + axis) for axis in range(rank)]
        blocked = {axis for axis, _ in self.blocks}
        outer = "".join(letters[axis].upper() if axis in blocked else letters[axis] for axis in self.order)
        return outer + "".join(f"{size}{letters[axis]}" for axis, size in self.blocks)

    def block(self, axis: int) -> int:
        """How many elements of `axis` lie inside one inner block."""
        return math.prod(size for blocked, size in self.blocks if blocked == axis)

    def storage_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of the C-contiguous buffer that holds `shape` in this layout."""
        return (*(ceil_div(shape[axis], self.block(axis)) for axis in self.order), *(size for _, size in self.blocks))

    def strides(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Elements from one index of each logical axis to the next; for a blocked axis, from block to block."""
        storage = [max(size, 1) for size in self.storage_shape(shape)]
        return tuple(math.prod(storage[self.order.index(axis) + 1 :]) for axis in range(len(shape)))


def _letters(alphabet: str, rank: int) -> str:
    """The letters of `alphabet` that name `rank` axes. Spatial letters drop out from the front: ncdhw, nchw, ncw."""
    leading = alphabet.removesuffix("dhw")
    if leading == alphabet or rank <= len(leading):
        return leading[:rank]
    return leading + "dhw"[len(leading) - rank :]
