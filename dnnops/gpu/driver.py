"""The CUDA driver's errors, and the addresses of its functions."""

from __future__ import annotations

from typing import Any

from cuda.bindings import driver

API_VERSION = 12000
LEGACY_STREAM = 1  # stream 0 is the default stream, as it is for the array libraries


def checked(result: tuple[Any, ...]) -> Any:
    """What a driver call returned, unless it failed."""
    if result[0]:
        failure = MemoryError if result[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY else RuntimeError
        raise failure(f"the CUDA driver reported {driver.CUresult(result[0]).name}")
    return result[-1]


def function_address(name: str) -> int:
    return int(checked(driver.cuGetProcAddress(name.encode(), API_VERSION, LEGACY_STREAM)[:2]))
