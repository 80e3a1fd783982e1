"""Check a request against a model's card and settle every default, once, at submission."""

import secrets
import unicodedata
from collections.abc import Iterable
from typing import Any

from denoised.errors import UserError
from denoised.jobs.card import Card
from denoised.jobs.request import SEEDS, EditRequest, GenerateRequest, Order, Sampler

INPAINTING_EVALUATIONS = 100  # Resampling brings short runs up to about this many.


class VersionGone(UserError):
    """No worker offers the pinned fingerprint."""


def choose_card(cards: list[Card], request: GenerateRequest, default_model: str | None) -> Card:
    """`cards` come best first: live before idle, newer before older."""
    names = list(dict.fromkeys(card.name for card in cards))
    pinned = {card.name for card in cards if card.fingerprint == request.fingerprint}
    candidates = pinned or {card.name for card in cards if card.workers} or set(names)
    name = request.model or (default_model if default_model in pinned or not pinned else None)
    if name is None and len(candidates) > 1:
        raise UserError(f"model is needed, as several are served: {_listed(sorted(candidates))}")
    name = name or candidates.pop()
    versions = [card for card in cards if card.name == name]
    if not versions:
        raise UserError(f"model={name!r} is not served; choose from {_listed(names)}")
    if request.fingerprint is None:
        return versions[0]
    for card in versions:
        if card.fingerprint == request.fingerprint and (card.workers or card is versions[0]):
            return card
    raise VersionGone(
        f"no worker offers fingerprint={request.fingerprint!r}; {name} is now at {versions[0].fingerprint}"
    )


def resolve(request: GenerateRequest, card: Card) -> Order:
    """For an inpainting request, `repaint` has been settled from the mask."""
    guidance = _guidance(request, card)
    sampler, steps = _sampler_and_steps(request, card, guidance)
    if request.eta and sampler != "ddim":
        raise UserError(f"eta={request.eta} applies to sampler 'ddim' only, not to {sampler!r}")
    return Order(
        model=card.name,
        fingerprint=card.fingerprint,
        n=request.n or 1,
        seed=secrets.randbelow(SEEDS) if request.seed is None else request.seed,
        sampler=sampler,
        steps=steps,
        eta=(request.eta or None),
        label=_label(request.label, card),
        guidance=guidance,
        **(_edit_fields(request, steps) if isinstance(request, EditRequest) else {}),
    )


def _sampler_and_steps(request: GenerateRequest, card: Card, guidance: float | None) -> tuple[Sampler, int]:
    misfit = _why_not_fitted(request, card, guidance)
    sampler = request.sampler
    if sampler is None and request.eta:
        sampler = "ddim"
    elif sampler is None:
        use_fitted = not misfit and (request.steps is not None or card.defaults.sampler == "fitted")
        sampler = "fitted" if use_fitted else card.defaults.general_sampler
    if sampler not in card.samplers:
        raise UserError(f"sampler={sampler!r} is not offered by {card.name}; choose from {_listed(card.samplers)}")
    if sampler == "fitted" and misfit:
        raise UserError(f"sampler='fitted' {misfit}")
    allowed = card.steps[sampler]
    steps = request.steps or allowed.default
    if not allowed.min <= steps <= allowed.max:
        raise UserError(f"steps={steps} must be from {allowed.min} to {allowed.max} for sampler {sampler!r}")
    return sampler, steps


def _why_not_fitted(request: GenerateRequest, card: Card, guidance: float | None) -> str | None:
    if card.fitted is None:
        return "needs `denoised calibrate`"
    if isinstance(request, EditRequest):
        return "does not make edits"
    if request.steps is not None and request.steps not in card.fitted.steps:
        return f"has no table for steps={request.steps}; choose from {_listed(card.fitted.steps)}"
    if guidance is not None and guidance != card.fitted.guidance:
        return f"has no table for guidance={guidance}; it was fitted at {card.fitted.guidance}"
    return None


def _guidance(request: GenerateRequest, card: Card) -> float | None:
    if card.defaults.guidance is not None:
        return card.defaults.guidance if request.guidance is None else request.guidance
    if request.guidance not in (None, 1):
        raise UserError(f"guidance={request.guidance} must be 1: {card.name} was not trained for guidance")
    return None


def _label(label: int | str | None, card: Card) -> str | None:
    if label is None:
        return None
    if not card.classes:
        raise UserError(f"label={label!r} cannot be used: {card.name} has no classes")
    if isinstance(label, str) and label in card.classes:
        return label
    text = _folded(str(label))
    meanings = {name for name in card.classes if _folded(name) == text}
    if text.isdecimal() and int(text) < len(card.classes):
        meanings.add(card.classes[int(text)])
    if len(meanings) > 1:
        raise UserError(f"label={label!r} could mean {_listed(sorted(meanings))}; give the exact name as text")
    if not meanings:
        raise UserError(
            f"label={label!r} is not a class of {card.name};"
            f" give an index below {len(card.classes)} or one of {_listed(card.classes)}"
        )
    return meanings.pop()


def _edit_fields(request: EditRequest, steps: int) -> dict[str, Any]:
    if request.repaint is None:
        if request.resample is not None:
            raise UserError(f"resample={request.resample} needs a mask")
        return {"strength": 0.5 if request.strength is None else request.strength}
    return {
        "strength": 1.0 if request.strength is None else request.strength,
        "repaint": request.repaint,
        "resample": request.resample or min(max(INPAINTING_EVALUATIONS // steps, 1), 10),
    }


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip().casefold()


def _listed(choices: Iterable[object], most: int = 30) -> str:
    shown = [repr(choice) for choice in choices]
    return ", ".join(shown[:most]) + (", …" if len(shown) > most else "")
