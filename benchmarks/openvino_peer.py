"""A diffusers network as OpenVINO runs it."""

import sys
from functools import cache

import torch

# OpenVINO and NNCF report their use over the network if they can import this.
sys.modules["openvino_telemetry"] = None

import nncf  # noqa: E402
import openvino  # noqa: E402

from benchmarks.reference import unipc_karras  # noqa: E402
from denoised.model.runtime import devices  # noqa: E402


class _Call(torch.nn.Module):
    def __init__(self, network, call):
        super().__init__()
        self.network, self.call = network, call

    def forward(self, *inputs):
        return self.call(self.network, *inputs)


def converted(network, call, *example):
    """`call(network, *inputs)` at the shapes of the example."""
    return openvino.convert_model(torch.export.export(_Call(network, call).eval(), example))


def pixel_unet(unet, in_int8):
    """(x, timestep) -> ε for the default architecture, made once for each number of rows."""

    @cache
    def for_rows(rows):
        model = converted(unet, lambda unet, x, t: unet(x, t).sample, torch.zeros(rows, 3, 32, 32), torch.zeros(1))
        if in_int8:
            inputs = nncf.Dataset(_inputs_in_sampling(compiled(model), rows))
            model = nncf.quantize(model, inputs, preset=nncf.QuantizationPreset.MIXED)
        return compiled(model)

    return lambda x, timestep: for_rows(len(x))(x, timestep.float().reshape(1))


def _inputs_in_sampling(network, rows):
    """What NNCF takes the ranges of activations from."""
    seen = []

    def evaluate(x, timestep):
        seen.append(inputs := (x, timestep.float().reshape(1)))
        return network(*inputs)

    for first in range(1000, 1008, rows):
        unipc_karras(evaluate, range(first, first + rows), 12)
    return [[each.numpy() for each in inputs] for inputs in seen]


def compiled(model):
    """Tensors to a tensor, on all cores and in the CPU's native precision where the model is not quantised."""
    precision = {"bf16": "bf16", "fp32": "f32"}[devices.native_precision(torch.device("cpu"))]
    options = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": precision}
    request = openvino.Core().compile_model(model, "CPU", options).create_infer_request()
    return lambda *inputs: torch.from_numpy(request.infer([each.numpy() for each in inputs])[0])
