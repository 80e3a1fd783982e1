"""The real checkpoint's whole chain against diffusers. Run by `make slow-checks`."""

from diffusers import DDPMPipeline

from tests.test_oracle import assert_same_picture, seeded


def test_ddpm_on_the_real_checkpoint(real):
    theirs = DDPMPipeline.from_pretrained(real.folder)(**seeded()).images
    assert_same_picture(real.folder, theirs, "ddpm", 1000)
