"""The checks in their order."""

from collections.abc import Callable, Iterator, Mapping

from denoised.doctor import host
from denoised.doctor.finding import Finding
from denoised.doctor.trial import try_model
from denoised.errors import UserError
from denoised.model.checkpoints import Checkpoint
from denoised.model.runtime import devices
from denoised.settings import Settings


def examine(settings: Settings, models: Mapping[str, Callable[[], Checkpoint]]) -> Iterator[Finding]:
    """Models are tried on the first device."""
    yield host.versions()
    yield host.driver(settings)
    try:
        found = devices.visible(settings.device)
        yield from map(host.describe, found)
    except UserError as error:
        found = []
        yield Finding("Device", str(error), is_fault=True)
    yield host.redis(settings)
    yield host.cpp_compiler(settings, found)
    for name, load in models.items() if found else ():
        try:
            checkpoint = load()
            yield Finding("Model", "{0}: {3}×{2}, channels: {1}".format(name, *checkpoint.shape))
            yield from try_model(checkpoint, found[0], settings)
        except UserError as error:
            yield Finding("Model", str(error), is_fault=True)
