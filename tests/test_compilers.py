"""Each kernel family compiles for hardware that this machine need not have."""

import functools

import llvmlite.binding as llvm
import pytest
import torch

import dnnops
from dnnops import calls
from dnnops.cpu import compiler
from dnnops.cpu.backend import CpuBackend
from dnnops.cpu.target import Target
from dnnops.gpu.schedule import Launch
from dnnops.kernels.signature import Signature
from tests import simulator


def lstm(x, hidden, **options):
    net = torch.nn.LSTM(x.shape[-1], hidden, **options)
    return dnnops.lstm, x[0, :2], dnnops.LSTMWeights.from_torch(net, trainable=False)


FAMILIES = {
    "pool": lambda x: (dnnops.pool, x, 3),
    "lrn": lambda x: (dnnops.lrn, x.contiguous(memory_format=torch.channels_last), 5),
    "depthwise": lambda x: (dnnops.depthwise, x, x[0, :, 0, 0]),
    "depthwise_conv": lambda x: (
        dnnops.depthwise_conv,
        x.contiguous(memory_format=torch.channels_last),
        x[0, :, None, :3, :3],
    ),
    "conv": lambda x: (dnnops.conv, x, x.new_zeros(64, 32, 2, 2)),
    "conv in a tile of Winograd's": lambda x: (dnnops.conv, x.new_zeros(64, 64, 24, 24), x.new_zeros(64, 64, 3, 3)),
    "integer matmul": lambda x: (dnnops.matmul, x.byte(), x.char()),
    "attention": lambda x: (functools.partial(dnnops.attention, causal=True), *[x.new_zeros(8, 8, 256, 64)] * 3),
    "softmax": lambda x: (dnnops.softmax, x, 1),
    "group_norm": lambda x: (dnnops.group_norm, x, 4, x[0, :, 0, 0]),
    "resize": lambda x: (dnnops.resize, x, 40),
    "reorder": lambda x: (dnnops.reorder, x, "nhwc"),
    "quantize": lambda x: (dnnops.quantize, x, 0.1),
    "comparison": lambda x: (dnnops.binary, x, x, "gt"),
    "lstm in a block": lambda x: lstm(x, 32),
    "lstm in a cluster": lambda x: lstm(x, 200),
    "lstm in a grid": lambda x: lstm(x, 600),
    "lstm with a projection": lambda x: lstm(x, 32, proj_size=8),
}


def steps(monkeypatch, backend, family, dtype):
    monkeypatch.setattr(calls, "backend_for", lambda device: backend)
    return dnnops.explain(*FAMILIES[family](torch.zeros(2, 32, 24, 24, dtype=dtype)))


@pytest.mark.parametrize(
    ("capability", "dtype"),
    [(90, torch.float32), (90, torch.float16), (80, torch.bfloat16), (75, torch.bfloat16)],
    ids=str,
)
@pytest.mark.parametrize("family", FAMILIES)
def test_cuda(monkeypatch, family, capability, dtype):
    tools = pytest.importorskip("numba_cuda_mlir.tools")
    if capability == 80 and not family.startswith(("conv", "attention")):
        pytest.skip("only the tensor cores' instructions differ from Hopper's")
    version = divmod(capability, 10)
    monkeypatch.setattr(
        tools, "get_gpu_compute_capability", lambda kind=str: version if kind is tuple else f"sm_{capability}"
    )
    from dnnops.gpu import toolchain

    plan = steps(monkeypatch, simulator.Simulator(simulator.H100._replace(capability=capability)), family, dtype)
    signatures = [Signature(step) for step in plan.steps + plan.standby if isinstance(step.schedule, Launch)]
    assert signatures
    for signature in {signature.key: signature for signature in signatures}.values():
        assert toolchain.compile_kernel(signature, capability).startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("target", "register"),
    [
        (Target("aarch64-unknown-linux-gnu", "generic", "+neon"), ".4s"),
        (Target("x86_64-unknown-linux-gnu", "haswell", "+avx2,+fma,+f16c"), "ymm"),
    ],
    ids=["neon", "avx2"],
)
@pytest.mark.parametrize("family", [name for name in FAMILIES if " in a " not in name])
def test_other_processors_get_vector_code(monkeypatch, family, target, register):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    main = max(steps(monkeypatch, CpuBackend(2, target), family, torch.float32).steps, key=lambda step: step.cost)
    assembly = compiler.target_machine(target).emit_assembly(compiler.compile_kernel(Signature(main), target))
    assert register in assembly
    assert "zmm" not in assembly
