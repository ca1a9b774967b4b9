"""ONNX Runtime as a graph device: each function is exported to ONNX, and run on the CPU."""

from functools import cache

import onnxruntime
import onnxscript
import torch
from torch.onnx._internal.exporter._registration import ONNXRegistry
from torch.utils import _pytree as pytree

from conformance.declarations import Declarations, Unsupported
from conformance.devices import Adapter, CannotCompile

DECLARATIONS = Declarations(
    unsupported=(
        Unsupported(
            dtypes=("bfloat16", "complex32", "complex64", "complex128"),
            reason="the runtime has few kernels for these, and numpy cannot carry all",
        ),
    )
)


class OnnxRuntime(Adapter):
    def run(self, function, *tensors):
        structures = []

        class Graph(torch.nn.Module):  # The exporter takes a module that returns a flat tuple.
            def forward(self, *inputs):
                results, structure = pytree.tree_flatten(function(*inputs))
                structures.append(structure)
                return tuple(results)

        arrays = [tensor.numpy() for tensor in tensors]
        graph, names = Graph().eval(), [f"input_{at}" for at in range(len(tensors))]
        onnxruntime.set_seed(int(torch.randint(2**31, ())))  # So that torch.manual_seed counts.
        try:
            copies = tuple(tensor.clone() for tensor in tensors)
            exported = torch.onnx.export(graph, copies, input_names=names, verbose=False)
            session = onnxruntime.InferenceSession(exported.model_proto.SerializeToString())
        except Exception as error:
            while error.__cause__:
                error = error.__cause__
            raise CannotCompile(f"{type(error).__name__}: {error}") from error
        given = dict(zip(names, arrays, strict=True))
        results = session.run(None, {each.name: given[each.name] for each in session.get_inputs()})
        return pytree.tree_unflatten(list(map(torch.as_tensor, results)), structures[-1])


def open_adapter():
    onnxruntime.set_default_logger_severity(4)  # Its errors are raised too.
    # Each export would read all of the exporter's ops again, which is over half of its time.
    ONNXRegistry.from_torchlib = staticmethod(cache(ONNXRegistry.from_torchlib))
    return OnnxRuntime(
        name="onnx",
        type="cpu",
        versions={"onnxruntime": onnxruntime.__version__, "onnxscript": onnxscript.__version__},
        features=frozenset({"graph_packing"}),
        declarations=DECLARATIONS,
    )
