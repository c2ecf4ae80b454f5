"""Serve DeepSparse timings to peers.py, from an environment of its own.

It reads one command a line: `load FILE.npz` builds an engine and writes its output beside the
file, and `run` answers with the seconds for one call.
"""

import os
import sys
import time

os.environ["NM_DISABLE_ANALYTICS"] = "1"  # both before the import, which otherwise calls home
os.environ["NM_VERSION_CHECK"] = "false"

import numpy as np
import onnx
from deepsparse import Engine
from onnx import helper, numpy_helper


def build(path: str, threads: int) -> tuple[Engine, np.ndarray]:
    arrays = np.load(path)
    x, weight, bias = arrays["x"], arrays["weight"], arrays["bias"]
    graph = helper.make_graph(
        [
            helper.make_node("MatMul", ["x", "w"], ["xw"]),
            helper.make_node("Add", ["xw", "b"], ["y"]),
        ],
        "linear",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [1, *x.shape])],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [1, len(x), len(weight)])],
        [numpy_helper.from_array(weight.T.copy(), "w"), numpy_helper.from_array(bias, "b")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7)
    onnx.save(model, f"{path}.onnx")
    engine = Engine(f"{path}.onnx", batch_size=1, num_cores=threads)
    np.save(f"{path}.npy", engine.run([x[None]])[0][0])
    return engine, x[None]


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # the engine prints
    for line in sys.stdin:
        if line.startswith("load "):
            engine, x = build(line[5:].strip(), int(sys.argv[1]))
        engine.run([x], val_inp=False)
        start, calls = time.perf_counter(), 0
        while time.perf_counter() - start < 0.01:
            engine.run([x], val_inp=False)
            calls += 1
        print((time.perf_counter() - start) / calls, file=answers)


if __name__ == "__main__":
    main()
