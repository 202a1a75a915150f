"""The processor that kernels are compiled for."""

from __future__ import annotations

import functools
import os
from typing import NamedTuple

import llvmlite.binding as llvm

from dnnops.planner.dtypes import DType


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    @property
    def has_masks(self) -> bool:
        """Whether a load or store of any element type can switch lanes off at no cost."""
        return self.has("avx512bw") and self.has("avx512vl")

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has_masks else 32 if self.has("avx2") else 16

    @property
    def registers(self) -> int:
        return 16 if self.is_x86 and not self.has_masks else 32

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // max(dtype.compute.size, 4)


@functools.cache
def host() -> Target:
    """This machine, narrowed by numba's NUMBA_CPU_NAME and NUMBA_CPU_FEATURES if they are set."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    name = os.environ.get("NUMBA_CPU_NAME")
    features = os.environ.get("NUMBA_CPU_FEATURES", "" if name == "generic" else llvm.get_host_cpu_features().flatten())
    return Target(llvm.get_process_triple(), name or llvm.get_host_cpu_name(), features)
