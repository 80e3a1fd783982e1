"""Whether a prompt fits its text encoder. Nothing is ever cut, since the end of a prompt may be what matters."""

from collections.abc import Sequence

lazy from tokenizers import Tokenizer

from denoised.errors import UserError


def check_length(name: str, text: str, tokenizers: Sequence[Tokenizer], most: int) -> None:
    """`most` counts the marks at either end, which the message leaves out. The message never quotes the text."""
    for tokenizer in tokenizers:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        marks, count = tokenizer.num_special_tokens_to_add(False), len(tokenizer.encode(text))
        if count > most:
            raise UserError(
                f"{name} has {count - marks} tokens, and the model takes at most {most - marks}; shorten it"
            )
