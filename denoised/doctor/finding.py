"""One line of the report."""

from typing import NamedTuple


class Finding(NamedTuple):
    subject: str
    text: str  # For a fault, its cause and remedy.
    is_fault: bool = False

    def __str__(self) -> str:
        return f"{'FAIL' if self.is_fault else 'ok':6}{self.subject:16}{self.text}"
