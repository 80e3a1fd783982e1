"""Count a prompt's tokens before its job is accepted, with the tokenizers that the model's workers have published."""

import asyncio
import json

lazy from tokenizers import Tokenizer  # It takes memory that an API with no text model can save.

from denoised.app.problems import Problem
from denoised.jobs.card import Card
from denoised.jobs.prompts import check_length
from denoised.jobs.request import ResolvedRequest
from denoised.queue.api import ApiQueue

VERSIONS_REMEMBERED = 8


class PromptChecker:
    def __init__(self, queue: ApiQueue) -> None:
        self._queue = queue
        self._tokenizers: dict[str, list] = {}

    async def check(self, request: ResolvedRequest, card: Card) -> None:
        for name, text in {"prompt": request.prompt, "negative_prompt": request.negative_prompt}.items():
            if text and card.prompt_tokens:
                check_length(name, text, await self._tokenizers_of(card), card.prompt_tokens)

    async def _tokenizers_of(self, card: Card) -> list:
        if card.version not in self._tokenizers:
            tokenizers = await asyncio.to_thread(_parse, await self._queue.tokenizers(card.version))
            if not tokenizers:
                raise Problem(503, f"no worker has published the tokenizer of {card.name} yet", retry_after=2)
            if len(self._tokenizers) >= VERSIONS_REMEMBERED:
                self._tokenizers.clear()
            self._tokenizers[card.version] = tokenizers
        return self._tokenizers[card.version]


def _parse(published: bytes | None) -> list:
    from_json = Tokenizer.from_str  # Imported here, so that a broken install is not taken for a bad file.
    try:
        return [from_json(file) for file in json.loads(published or "[]")]
    except Exception:  # tokenizers raises no narrower kind.
        return []
