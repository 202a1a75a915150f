"""The GPU's native launch loop, on a mock of the driver."""

import ctypes

import pytest

from dnnops.cpu.entry import address_of
from dnnops.gpu import launches
from dnnops.gpu.launches import OWN, STREAM, TURN, NativeCall, fixed
from dnnops.gpu.schedule import Launch
from dnnops.kernels.signature import Signature
from dnnops.planner import dtypes
from dnnops.planner.plan import Step
from dnnops.planner.tensor import Tensor

CONTEXT = 77


def word_at(address):
    return ctypes.c_int64.from_address(address)


@pytest.mark.parametrize(("current", "is_capturing"), [(CONTEXT, False), (5, True)])
def test_words_loops_contexts_and_failures(current, is_capturing):
    log, kept = [], []

    def mock(count, function):
        kept.append(ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * count)(lambda *given: function(*given) or 0))
        return address_of(kept[-1])

    driver = [
        mock(1, lambda answer: setattr(word_at(answer), "value", current)),
        mock(1, lambda context: log.append(("push", context))),
        mock(1, lambda _: log.append("pop")),
        mock(2, lambda _, answer: setattr(word_at(answer), "value", is_capturing)),
    ]
    calls = [
        NativeCall(mock(16, lambda *words: log.append(words[-3:])), [*fixed(*range(13)), (STREAM, 0), (0, 4), (1, -1)]),
        NativeCall(mock(1, lambda turn: log.append(turn)), [(TURN, 0)]),
        NativeCall(
            mock(1, lambda at: log.append(word_at(at).value)), [(OWN, 160), *[(TURN, 10)] * 20], back=1, turns=2
        ),
        NativeCall(mock(1, lambda address: address - 100), [(0, 0)], errors=1000),
    ]
    run = launches.runner(calls, 2, CONTEXT, driver, log.append, reports_capture=True)
    for first, statuses in (100, [launches.CAPTURED] * is_capturing), (103, [1003]):
        log.clear()
        run(9, first, 1 << 40)
        made = [(9, first + 4, (1 << 40) - 1), 0, 10, 1, 11]
        assert log == (made if current == CONTEXT else [("push", CONTEXT), *made, "pop"]) + statuses


@pytest.mark.parametrize("launch", [Launch(7, 640), Launch(8, cluster=4), Launch(9, cooperative=True)], ids=str)
def test_a_kernel_launch_matches_the_drivers_structures(launch):
    driver, seen = pytest.importorskip("cuda.bindings.driver"), []

    @ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * 4)
    def launch_kernel(config, function, pointers, extra):
        if pointers:
            parameters = [word_at(word_at(pointers + 8 * n).value).value for n in range(3)]
        else:
            first, buffer, second, size, end = (word_at(extra + 8 * n).value for n in range(5))
            assert (first, second, end) == (1, 2, 0)
            parameters = [word_at(buffer + n).value for n in range(0, word_at(size).value, 8)]
        given, attribute = driver.CUlaunchConfig(config), driver.CUlaunchAttribute(word_at(config + 40).value)
        sizes = [getattr(given, f"{part}Dim{axis}") for part in ("grid", "block") for axis in "XYZ"]
        special = given.numAttrs and (attribute.id.name, attribute.value.clusterDim.x)
        seen.extend(
            [
                function,
                bool(pointers) + bool(extra),
                parameters,
                sizes,
                given.sharedMemBytes,
                int(given.hStream),
                special,
            ]
        )
        return 0

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int64)
    def get_context(answer):
        word_at(answer).value = CONTEXT
        return 0

    signature = Signature(Step(print, (Tensor(dtypes.float32, (2,), (1,), offset=16), -5), launch, 0))
    call = launches.kernel_launch(address_of(launch_kernel), 33, launch, signature)
    launches.runner([call], 1, CONTEXT, [address_of(get_context)] * 4, seen.append, reports_capture=False)(9, 4000)
    special = (
        ("CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION", 4)
        if launch.cluster
        else launch.cooperative and ("CU_LAUNCH_ATTRIBUTE_COOPERATIVE", 1)
    )
    assert seen == [33, 1, [0, 4016, -5], [launch.blocks, 1, 1, 256, 1, 1], launch.shared_bytes, 9, special]
