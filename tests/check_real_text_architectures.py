"""The full-size SD 1.5 and SDXL U-Nets, with random weights. Run by `make slow-checks`."""

import psutil
import pytest
import torch
from diffusers import UNet2DConditionModel

from denoised.model.checkpoints import weights
from denoised.model.checkpoints.configs import parse
from denoised.model.networks.text_unet import EncodedText, TextUNet
from denoised.model.networks.text_unet_config import TextArchitecture
from tests.text_models import FULL_SIZE_UNETS

PARAMETERS = {"sd15": 859_520_964, "sdxl": 2_567_463_684}  # Of the published checkpoints.


@pytest.mark.parametrize("family", FULL_SIZE_UNETS)
@torch.no_grad()
def test_every_weight_is_consumed_and_one_evaluation_agrees(family, tmp_path, monkeypatch, two_threads):
    if psutil.virtual_memory().available < 5.5 * PARAMETERS[family]:
        pytest.skip("there is too little memory for its weights in fp32")
    oracle = UNet2DConditionModel(**FULL_SIZE_UNETS[family]).eval()
    assert sum(parameter.numel() for parameter in oracle.parameters()) == PARAMETERS[family]
    x, timesteps = torch.randn(1, 4, 16, 24), torch.tensor([601.0])
    text, pooled = torch.randn(77, oracle.config.cross_attention_dim), torch.randn(1280)
    added = {"text_embeds": pooled[None], "time_ids": torch.tensor([[128.0, 192, 0, 0, 128, 192]])}
    expected = oracle(x, timesteps, text[None], added_cond_kwargs=added).sample

    config, tensors = parse(TextArchitecture, dict(oracle.config), tmp_path), oracle.state_dict()
    del oracle
    # Straight from memory, since the file would be 10 GB.
    monkeypatch.setattr(weights, "_entries", lambda _: [(name, t.shape, t.detach) for name, t in tensors.items()])
    with torch.device("meta"):
        unet = TextUNet(config, 77)
    weights.fill(unet, weights.StoredTensors([tmp_path]), unet.layers_of_forward())
    output = unet(x, unet.condition_of(timesteps, [unet.prompt(EncodedText(text, pooled), 128, 192)]))
    assert float((output - expected).norm() / expected.norm()) < 1e-4
