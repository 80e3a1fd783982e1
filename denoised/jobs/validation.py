"""Check a request's fields, and say in a sentence what is wrong with each."""

import difflib
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from denoised.errors import UserError
from denoised.jobs.request import EditRequest, GenerateRequest

_ADVICE = {
    **dict.fromkeys(("text", "inputs"), "use prompt"),
    **dict.fromkeys(("num_images", "num_images_per_prompt", "num_outputs", "batch_size", "count"), "use n"),
    **dict.fromkeys(("num_inference_steps", "num_steps"), "use steps"),
    **dict.fromkeys(("guidance_scale", "cfg_scale"), "use guidance"),
    **dict.fromkeys(("class", "class_label", "class_labels"), "use label"),
    "size": "use width and height",
    **dict.fromkeys(
        ("image", "mask", *EditRequest.model_fields.keys() - GenerateRequest.model_fields),
        "it belongs to an edit (/v1/edit, or model.edit)",
    ),
    "mask_image": "use mask",
    **dict.fromkeys(("meta", "tags", "user_data"), "use metadata"),
    **dict.fromkeys(("callback", "callback_url"), "use webhook"),
    "scheduler": "use sampler",
    "generator": "use seed",
}
_NOT_QUOTED = ("metadata", "webhook", "prompt", "negative_prompt")  # They may be long, or secret.


def validate[Fields: GenerateRequest](kind: type[Fields], fields: Mapping[str, Any]) -> Fields:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise UserError(explain(error.errors(), kind)) from error


def explain(faults: Sequence[Mapping[str, Any]], kind: type[GenerateRequest] = GenerateRequest) -> str:
    """Name each field, its value and what is allowed."""
    sentences: dict[str, str] = {}
    for fault in faults[:10]:
        name = next((str(part) for part in fault["loc"] if part not in ("query", "path", "header")), "the body")
        if fault["type"] == "extra_forbidden":
            sentences[name] = f"{name!r:.80} is not a field; {_advise(name, list(kind.model_fields))}"
        else:
            allowed = fault["msg"].removeprefix("Value error, ").removeprefix("Input ")
            shown = name if name in _NOT_QUOTED else f"{name}={fault['input']!r:.80}"
            sentences.setdefault(name, f"{shown} {_range_of(name) or allowed}")
    return "; ".join(sentences.values())


def _range_of(name: str) -> str | None:
    schema = EditRequest.model_json_schema()["properties"].get(name, {}).get("anyOf", [{}])[0]
    if name == "steps":
        return "must be a whole number from 1 to the sampler's most, which GET /v1/models shows"
    if name in ("width", "height"):
        return "must be a whole number that the model's `sides` allow, which GET /v1/models shows"
    if "maximum" not in schema:
        return None
    kind = "a whole number" if schema["type"] == "integer" else "a number"
    return f"must be {kind} from {schema['minimum']:.0f} to {schema['maximum']:.0f}"


def _advise(name: str, fields: list[str]) -> str:
    if alike := difflib.get_close_matches(name.lower(), fields, 1):
        return _ADVICE.get(name, f"did you mean {alike[0]}?")
    return _ADVICE.get(name, f"the fields are {', '.join(fields)}")
