"""The `onnx` package's own node tests, for every operator that dnnops covers."""

import collections
import warnings

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

from dnnops.planner.dtypes import BY_NAME
from tests.onnx_nodes import NODES, LeftOut

# ONNX Runtime fails these too.
DIFFERENT = {
    "dilations_large_count_include_pad_is_1_ceil_mode_is_True": "a divisor that counts ceil mode's overhang",
    **{f"small_log_probability_float{bits}": "a log-probability within one epsilon of zero" for bits in (32, 64)},
}


def run(case):
    for part, reason in DIFFERENT.items():
        if part in case.name:
            raise LeftOut(reason)
    (node,), (given, expected) = case.model.graph.node, case.data_sets[0]
    given, expected = (
        [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x) for x in side]
        for side in (given, expected)
    )
    if any(array.dtype.name not in BY_NAME for array in given + expected):
        raise LeftOut("an element type that dnnops does not have")
    arrays = dict(zip((value.name for value in case.model.graph.input), given, strict=True))
    options = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
    options |= {"outputs": len(node.output)} if node.op_type in ("MaxPool", "Attention") else {}
    results = NODES[node.op_type](*map(arrays.get, node.input), **options)
    named = zip(node.output, results if isinstance(results, tuple) else [results], strict=False)
    for result, wanted in zip((result for name, result in named if name), expected, strict=True):
        assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
        # ONNX's references round after each step in a half type, where dnnops rounds once.
        tolerance = max(case.rtol, {"float16": 2**-9, "bfloat16": 2**-6}.get(wanted.dtype.name, 0))
        np.testing.assert_allclose(result.astype(float), wanted.astype(float), rtol=tolerance, atol=case.atol)


def test_node_cases():
    with warnings.catch_warnings(action="ignore"):
        cases = [
            case for case in collect_testcases() if len(case.model.graph.node) == 1 and "_expanded" not in case.name
        ]
    passed, left_out, failures = collections.Counter(), collections.Counter(), {}
    for case in (case for case in cases if case.model.graph.node[0].op_type in NODES):
        try:
            run(case)
            passed[case.model.graph.node[0].op_type] += 1
        except LeftOut as reason:
            left_out[str(reason)] += 1
        except Exception as error:
            failures[case.name] = " ".join(str(error).split())[:200]
    print(f"onnx {onnx.__version__}: {passed.total()} passed. Left out: {dict(left_out)}")
    assert not failures, "\n".join(f"{name}: {error}" for name, error in failures.items())
    assert passed.keys() == NODES.keys()
