"""Offers the CUDA kernels to the planner, and launches a finished plan through the driver."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any

import numpy as np
from cuda.bindings import driver

from dnnops.gpu import (
    attention,
    attention_gradient,
    contractions,
    correlations,
    cublas,
    gathers,
    launches,
    lstm,
    lstm_gradient,
    maps,
    reductions,
    replay,
    windows,
)
from dnnops.gpu.driver import checked, function_address
from dnnops.gpu.launches import NativeCall
from dnnops.gpu.schedule import Gpu, Launch, Repeat
from dnnops.kernels import cache
from dnnops.kernels.attention import AttentionGradientJob, AttentionJob
from dnnops.kernels.contraction import ContractJob
from dnnops.kernels.correlation import CorrelationJob
from dnnops.kernels.gather import GatherJob
from dnnops.kernels.recurrence import RecurrenceJob
from dnnops.kernels.recurrence_gradient import CellGradientJob
from dnnops.kernels.reduction import ReduceJob
from dnnops.kernels.signature import Signature
from dnnops.kernels.window import WindowJob
from dnnops.planner.maps import MapJob
from dnnops.planner.plan import Candidates, Plan, Runner

CANDIDATES: dict[type, Any] = {
    MapJob: maps.candidates,
    ReduceJob: reductions.candidates,
    GatherJob: gathers.candidates,
    WindowJob: windows.candidates,
    RecurrenceJob: lstm.candidates,
    ContractJob: contractions.candidates,
    AttentionJob: attention.candidates,
    AttentionGradientJob: attention_gradient.candidates,
    CellGradientJob: lstm_gradient.candidates,
    CorrelationJob: correlations.candidates,
}

LONG_PLAN = 24  # launches, from which a single operator is replayed as a graph too


@functools.cache
def _toolchain() -> str:
    return f"numba-cuda-mlir {version('numba-cuda-mlir')} bindings {version('cuda-bindings')}"


class CudaBackend:
    def __init__(self, number: int) -> None:
        checked(driver.cuInit(0))
        device = checked(driver.cuDeviceGet(number))

        def attribute(name: str) -> int:
            return checked(
                driver.cuDeviceGetAttribute(getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device)
            )

        self.gpu = Gpu(
            checked(driver.cuDeviceGetName(128, device)).partition(b"\0")[0].decode(),
            10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR"),
            attribute("MULTIPROCESSOR_COUNT"),
            attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            attribute("MEMORY_CLOCK_RATE") * attribute("GLOBAL_MEMORY_BUS_WIDTH") // 4500,  # 90% of the double rate
        )
        self.name, self.identity = f"cuda:{number}", repr(self.gpu)
        self.grain = self.gpu.grain
        self.context = checked(driver.cuDevicePrimaryCtxRetain(device))
        self._functions: dict[str, Any] = {}
        self._driver = list(map(function_address, launches.DRIVER_FUNCTIONS))
        self._captured: dict[int, object] = {}

    def candidates(self, job: Any) -> Candidates:
        return CANDIDATES[type(job)](self.gpu, job)

    @contextmanager
    def _current(self) -> Iterator[None]:
        checked(driver.cuCtxPushCurrent(self.context))
        try:
            yield
        finally:
            checked(driver.cuCtxPopCurrent())

    def _cubin(self, signature: Signature) -> bytes:
        def compile_now() -> bytes:
            from dnnops.gpu import toolchain

            with self._current():
                return toolchain.compile_kernel(signature, self.gpu.capability)

        return cache.fetch(f"{_toolchain()} sm_{self.gpu.capability} {signature.key}", compile_now)

    def _function(self, signature: Signature) -> Any:
        with cache.compiling:
            if signature.key not in self._functions:
                library = checked(driver.cuLibraryLoadData(self._cubin(signature), None, None, 0, None, None, 0))
                function = checked(driver.cuKernelGetFunction(checked(driver.cuLibraryEnumerateKernels(1, library))[0]))
                limits = {"MAX_DYNAMIC_SHARED_SIZE_BYTES": self.gpu.shared_bytes}
                limits |= {"NON_PORTABLE_CLUSTER_SIZE_ALLOWED": 1} if self.gpu.capability >= 90 else {}
                for name, limit in limits.items():
                    checked(
                        driver.cuFuncSetAttribute(
                            function, getattr(driver.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}"), limit
                        )
                    )
                self._functions[signature.key] = function
            return self._functions[signature.key]

    @functools.cached_property
    def _cublas(self) -> int:
        return cublas.new_handle()

    @functools.cached_property
    def _uploads(self) -> Any:
        """A stream of our own, so that an upload does not wait for the caller's queued work."""
        return checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value))

    def precompile(self, plan: Plan) -> None:
        for step in plan.standby:
            if isinstance(step.schedule, Launch):
                self._cubin(Signature(step))

    def bind(self, plan: Plan) -> Runner:
        calls: list[NativeCall] = []
        with self._current():
            for step in plan.steps:
                if isinstance(step.schedule, Repeat):
                    calls[-1] = calls[-1]._replace(back=step.schedule.steps - 1, turns=step.schedule.turns)
                elif isinstance(step.schedule, cublas.Product):
                    calls.append(cublas.native_call(self._cublas, step.schedule))
                else:
                    signature = Signature(step)
                    function = int(self._function(signature))
                    calls.append(launches.kernel_launch(self._driver[-1], function, step.schedule, signature))
        on_status = functools.partial(self._on_status, plan.owners)

        def runner(calls: Sequence[NativeCall], reports_capture: bool = False) -> Runner:
            return launches.runner(
                calls, plan.slots, int(self.context), self._driver, on_status, reports_capture=reports_capture
            )

        whole = runner(calls, bool(plan.owners))
        if (plan.null_slot is None and len(calls) < LONG_PLAN) or any(call.is_cooperative for call in calls):
            return whole
        part = replay.replayed_part(calls, {plan.null_slot, *range(plan.scratch_slot, plan.slots)})
        if sum(call.turns for call in calls[part]) < replay.LEAST_LAUNCHES:
            return whole
        parts = [runner(some) if some else None for some in (calls[: part.start], calls[part], calls[part.stop :])]
        slots = set().union(*(call.slots for call in calls[part]))
        return replay.replaying(whole, parts, slots, self._current, int(self.context))

    def _on_status(self, owners: tuple[object, ...], status: int) -> None:
        if status == launches.CAPTURED:  # the caller's graph will read that memory after the plan has been dropped
            self._captured[id(owners)] = owners
        elif status > launches.CUBLAS_ERRORS:
            cublas.check(status - launches.CUBLAS_ERRORS)
        else:
            checked((status,))

    def allocate(self, size: int) -> tuple[int, object]:
        with self._current():
            memory = checked(driver.cuMemAlloc(max(size, 1)))
        owner = threading.Event()  # any object that can be weakly referenced
        weakref.finalize(owner, self._free, memory).atexit = False
        return int(memory), owner

    def upload(self, array: np.ndarray) -> tuple[int, object]:
        array, (address, owner) = np.ascontiguousarray(array), self.allocate(array.nbytes)
        with self._current():
            checked(driver.cuMemcpyHtoDAsync(address, array.ctypes.data, array.nbytes, self._uploads))
            checked(driver.cuStreamSynchronize(self._uploads))  # any stream may read it next
        return address, owner

    def _free(self, memory: Any) -> None:
        with self._current():
            driver.cuCtxSynchronize()  # kernels on any stream may still be reading it
            driver.cuMemFree(memory)

    def synchronize(self, stream: int) -> None:
        with self._current():
            checked(driver.cuStreamSynchronize(stream))
