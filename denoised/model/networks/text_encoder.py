"""A prompt through a tokenizer and CLIP or T5, or through two of each for SDXL. Those are transformers' own."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from tokenizers import Tokenizer

from denoised.jobs.prompts import check_length
from denoised.model.networks.text_unet import EncodedText


class TextModel(NamedTuple):
    tokenizer: Any
    network: Any


class TextEncoder:
    def __init__(self, models: Sequence[TextModel], tokens: int, blank_is_zeros: bool, digest: str) -> None:
        """`digest` identifies its files. With `blank_is_zeros`, it was trained to be steered away from zeros."""
        self._models, self.tokens, self._blank_is_zeros, self.digest = models, tokens, blank_is_zeros, digest
        self.tokenizer_files: list[str] = [model.tokenizer.backend_tokenizer.to_str() for model in models]
        self._counters = [Tokenizer.from_str(file) for file in self.tokenizer_files]

    def to(self, device: torch.device) -> TextEncoder:
        for model in self._models:
            model.network.to(device)
        return self

    def encode(self, text: str, name: str = "prompt") -> EncodedText:
        check_length(name, text, self._counters, self.tokens)
        outputs = []
        for tokenizer, network in self._models:
            tokens = tokenizer(text, padding="max_length", max_length=self.tokens, return_tensors="pt")
            sees_padding = not getattr(network.config, "use_attention_mask", False)
            mask = None if sees_padding else tokens.attention_mask.to(network.device)
            outputs.append(network(tokens.input_ids.to(network.device), attention_mask=mask, output_hidden_states=True))
        if len(outputs) == 1:
            return EncodedText(outputs[0].last_hidden_state[0], None)
        # Podell et al. 2023, section 2.1: each model's last layer but one, and the second's pooled output.
        side_by_side = torch.cat([output.hidden_states[-2][0] for output in outputs], dim=1)
        return EncodedText(side_by_side, outputs[-1].text_embeds[0])

    def encode_negative(self, text: str | None) -> EncodedText:
        encoded = self.encode(text or "", "negative_prompt")
        if text or not self._blank_is_zeros or encoded.pooled is None:
            return encoded
        return EncodedText(torch.zeros_like(encoded.tokens), torch.zeros_like(encoded.pooled))
