"""A diffusers network as OpenVINO runs it."""

import sys

import torch

# OpenVINO and NNCF report their use over the network if they can import this.
sys.modules["openvino_telemetry"] = None

import openvino  # noqa: E402


class _Traceable(torch.nn.Module):
    def __init__(self, network, call):
        super().__init__()
        self.network, self.call = network, call

    def forward(self, *inputs):
        return self.call(self.network, *inputs)


def converted(network, call, *example):
    """`call(network, *inputs)` at the shapes of the example."""
    shapes = [tuple(each.shape) for each in example]
    return openvino.convert_model(_Traceable(network, call).eval(), example_input=example, input=shapes)


def compiled(model):
    """Tensors to a tensor, on all cores and in bf16 where the model is not quantised."""
    options = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "bf16"}
    request = openvino.Core().compile_model(model, "CPU", options).create_infer_request()
    return lambda *inputs: torch.from_numpy(request.infer([each.numpy() for each in inputs])[0])
