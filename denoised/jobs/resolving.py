"""Check a request against a model's card and settle every default, once, at submission."""

import secrets
import unicodedata
from collections.abc import Iterable
from typing import Any

from denoised.errors import UserError
from denoised.jobs.card import Card, FittedTable
from denoised.jobs.request import FITTED, SEEDS, EditRequest, GenerateRequest, ResolvedRequest

INPAINTING_EVALUATIONS = 100  # Resampling brings short runs up to about this many.
MOST_DEFAULT_RESAMPLES = 10


class VersionGone(UserError):
    """No worker offers the pinned fingerprint, table or precision."""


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
        still_offered = card.workers or card is versions[0] or card.fingerprint in versions[0].earlier_fingerprints
        if card.fingerprint == request.fingerprint and still_offered:
            return card
    raise VersionGone(
        f"no worker offers fingerprint={request.fingerprint!r}; {name} is now at {versions[0].fingerprint}"
    )


def resolve(request: GenerateRequest, card: Card) -> ResolvedRequest:
    """For an inpainting request, `repaint` has been settled from the mask."""
    if request.precision and card.workers and request.precision not in card.precisions:
        raise VersionGone(
            f"no worker draws {card.name} with precision={request.precision!r}, only {_listed(card.precisions)};"
            f" start one with DENOISED_PRECISION={request.precision}"
        )
    guidance = _guidance(request, card)
    if table := _pinned_table(request, card):
        guidance = None if guidance is None else table.guidance
    sampler, steps = (FITTED, table.steps) if table else _sampler_and_steps(request, card, guidance)
    if sampler == FITTED and not table:
        table = next((latest for latest in card.tables if latest.steps == steps), None)
    if request.eta and sampler != "ddim":
        raise UserError(f"eta={request.eta} applies to sampler 'ddim' only, not to {sampler!r}")
    return ResolvedRequest(
        model=card.name,
        fingerprint=card.fingerprint,
        n=request.n or 1,
        seed=secrets.randbelow(SEEDS) if request.seed is None else request.seed,
        sampler=sampler,
        steps=steps,
        table=table.id if table else None,
        precision=request.precision,
        eta=(request.eta or None),
        **_label_fields(request, card),
        guidance=guidance,
        **_text_fields(request, card, guidance),
        **_size_fields(request, card),
        **(_edit_fields(request, card, steps) if isinstance(request, EditRequest) else {}),
    )


def at_size(card: Card, request: GenerateRequest | ResolvedRequest) -> Card:
    """The card as it would be if the model's own size were the request's."""
    size = _size_fields(request, card)
    return card.model_copy(update=size) if size else card


def _size_fields(request: GenerateRequest | ResolvedRequest, card: Card) -> dict[str, Any]:
    size = {"width": request.width or card.width, "height": request.height or card.height}
    if card.sides is None:
        if size != {"width": card.width, "height": card.height}:
            raise UserError(f"width and height cannot be chosen: {card.name} draws only at {card.width}×{card.height}")
        return {}
    stride, least, most = card.sides.stride, card.sides.min, card.sides.max
    if wrong := [f"{name}={side}" for name, side in size.items() if side % stride or not least <= side <= most]:
        raise UserError(f"{' and '.join(wrong)} must be a multiple of {stride} from {least} to {most}")
    return size


def _text_fields(request: GenerateRequest, card: Card, guidance: float | None) -> dict[str, Any]:
    if card.prompt_tokens is None:
        if request.prompt or request.negative_prompt:
            raise UserError(f"a prompt cannot be used: {card.name} takes no text")
        return {}
    negative = request.negative_prompt if request.negative_prompt and request.negative_prompt.strip() else None
    if negative and guidance == 1:
        raise UserError("negative_prompt acts through guidance, so it needs a guidance above 1")
    return {"prompt": request.prompt or "", "negative_prompt": negative}


def _pinned_table(request: GenerateRequest, card: Card) -> FittedTable | None:
    """A table that does not fit the other fields is left from a request that has been changed since."""
    if not request.table or request.sampler not in (None, FITTED) or isinstance(request, EditRequest):
        return None
    table = next((table for table in card.tables if table.id == request.table), None)
    if table is None:
        raise VersionGone(f"{card.name} has no table={request.table!r}; its workers need the calibration that had it")
    return table if request.steps in (None, table.steps) and request.guidance in (None, table.guidance) else None


def _sampler_and_steps(request: GenerateRequest, card: Card, guidance: float | None) -> tuple[str, int]:
    misfit = _why_not_fitted(request, card, guidance)
    sampler = request.sampler
    if sampler is None and request.eta:
        sampler = "ddim"
    elif sampler is None:
        prefers_fitted = request.steps is not None or card.defaults.sampler == FITTED
        use_fitted = prefers_fitted and not misfit and FITTED in card.samplers
        sampler = FITTED if use_fitted else card.defaults.general_sampler
    allowed = (card.steps | card.unsafe_samplers).get(sampler)
    if allowed is None and sampler != FITTED:
        raise UserError(f"sampler={sampler!r} is not offered by {card.name}; choose from {_listed(card.samplers)}")
    if allowed is None or (sampler == FITTED and misfit):
        raise UserError(f"sampler='fitted' {misfit}")
    if sampler in card.unsafe_samplers and request.steps is None and request.eta != 1:
        raise UserError(
            f"sampler={sampler!r} gives noisy pictures with {card.name}, as with most briefly trained models;"
            f" choose from {_listed(card.samplers)}, or give steps to use it all the same"
        )
    steps = request.steps or allowed.default
    if not allowed.min <= steps <= allowed.max:
        raise UserError(f"steps={steps} must be from {allowed.min} to {allowed.max} for sampler {sampler!r}")
    return sampler, steps


def _why_not_fitted(request: GenerateRequest, card: Card, guidance: float | None) -> str | None:
    if card.fitted is None:
        return f"is not offered by {card.name}, which needs `denoised calibrate` for it"
    if isinstance(request, EditRequest):
        return "does not make edits"
    if request.steps is not None and request.steps not in card.fitted.steps:
        return f"has no table for steps={request.steps}; choose from {_listed(card.fitted.steps)}"
    if guidance is not None and guidance != card.fitted.guidance:
        return f"has no table for guidance={guidance}; it was fitted at {card.fitted.guidance}"
    return None


def _guidance(request: GenerateRequest, card: Card) -> float | None:
    if card.defaults.guidance is not None:
        guidance = card.defaults.guidance if request.guidance is None else request.guidance
        return max(guidance, 1.0) if card.prompt_tokens else guidance  # As in diffusers, less than 1 is none too.
    if request.guidance not in (None, 1):
        raise UserError(f"guidance={request.guidance} must be 1: {card.name} was not trained for guidance")
    return None


def _label_fields(request: GenerateRequest, card: Card) -> dict[str, Any]:
    """A pin for another label is left from a request that has been changed since."""
    if request.label is None:
        return {}
    if card.is_earlier:  # Its fingerprint covers the names.
        return {"label": _label(request.label, card)}
    index, _, name = (request.label_pin or "").partition(":")
    if not (request.label_pin and name == request.label and int(index) < len(card.classes)):
        name = _label(request.label, card)
        index = str(card.classes.index(name))
    return {"label": name, "label_pin": f"{index}:{name}"}


def _label(label: int | str, card: Card) -> str:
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


def _edit_fields(request: EditRequest, card: Card, steps: int) -> dict[str, Any]:
    if request.repaint is None:
        if request.resample is not None:
            raise UserError(f"resample={request.resample} needs a mask")
        return {"strength": card.defaults.strength if request.strength is None else request.strength}
    by_steps = min(max(INPAINTING_EVALUATIONS // steps, 1), MOST_DEFAULT_RESAMPLES)
    return {
        "strength": card.defaults.masked_strength if request.strength is None else request.strength,
        "repaint": request.repaint,
        "resample": request.resample or card.defaults.resample or by_steps,
    }


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip().casefold()


def _listed(choices: Iterable[object], most: int = 30) -> str:
    shown = [repr(choice) for choice in choices]
    return ", ".join(shown[:most]) + (", …" if len(shown) > most else "")
