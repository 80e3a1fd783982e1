"""The parts of the form for large networks. `check_compiling` runs them compiled."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from denoised.model.networks import cpu_form, packed, strips
from denoised.model.networks.kernels import Kernels
from denoised.model.networks.layers import BlockSettings, Resnet, Upsample
from denoised.model.runtime.runner import relative_distance

pytestmark = pytest.mark.skipif(not packed.is_supported(torch.float32), reason="torch has no oneDNN")


@torch.no_grad()
def check_strips(kernels, height, width, tiles, channels, modulates):
    torch.manual_seed(0)
    resnet = Resnet(BlockSettings(groups=2, eps=1e-5, modulates=modulates), channels, 6).eval()
    resnet.columns = slice(1, 13 if modulates else 7)
    x, condition = torch.randn(2, channels, height, width), torch.randn(2, 13)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(strips, "TILES_IN_A_STRIP", tiles)
        for layer in (resnet, Upsample(channels)):
            faster = cpu_form.cpu_form(layer, torch.float32, kernels)
            torch.testing.assert_close(faster(x, condition), layer(x, condition), atol=1e-3, rtol=1e-3)


def check_attention(kernels, queries, keys, sharpness, at_once):
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, 3, length, 8).bfloat16() for length in (queries, keys, keys))
    q, k = q * sharpness, k + 30  # Trained keys have such a common part, which only rounding can see.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu_form, "SCORES_AT_ONCE", at_once)
        attended = cpu_form.attend_in_chunks(kernels, q, k, v).float()
    assert relative_distance(attended, F.scaled_dot_product_attention(q.float(), k.float(), v.float())) < 0.03


SIDES = st.integers(1, 11)
STRIPS = SIDES, SIDES, st.sampled_from([1, 7, 1024]), st.sampled_from([4, 6, 38]), st.booleans()
ATTENTION = st.integers(1, 40), st.integers(1, 80), st.sampled_from([0, 1, 4]), st.sampled_from([1, 300, 10**6])


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.tuples(*STRIPS))
def test_strips_give_the_plain_layers_result_at_any_size(case):
    check_strips(Kernels(), *case)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.tuples(*ATTENTION))
def test_attention_in_chunks_is_attention(case):
    check_attention(Kernels(), *case)


def test_attention_weights_are_powers_of_two_however_far_the_scores_are_from_zero():
    scores = (torch.linspace(-200, 0, 4000) + torch.tensor([[0], [-3000], [90]])).bfloat16()
    weights = Kernels().attention_weights(scores.view(torch.int32)).view(torch.bfloat16)
    expected = (scores.float() - scores.float().amax(dim=1, keepdim=True)).exp2()
    torch.testing.assert_close(weights.float(), expected, rtol=0.007, atol=1e-37)


def test_the_activation_in_bf16_is_silu_over_its_whole_range():
    x = torch.cat([torch.linspace(-40, 40, 2001), torch.tensor([-1e30, 1e30, torch.nan])]).bfloat16()
    activated = Kernels().activate(x[None, None], torch.ones(len(x)), torch.zeros(len(x)))[1, 1]
    torch.testing.assert_close(activated.float(), F.silu(x.float()), rtol=2**-8, atol=3e-5, equal_nan=True)
