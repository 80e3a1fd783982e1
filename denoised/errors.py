"""The error that a person can put right."""

from collections.abc import Callable

lazy from pydantic import ValidationError

EXIT_UNUSABLE = 2  # Tells a supervisor that a restart would not help.


class UserError(Exception):
    """Its message is one line that names the cause and what to do; it is shown without a traceback."""


def describe(error: ValidationError, rename: Callable[[str], str] = str) -> str:
    """Name each refused setting of a file or the environment, with its value and the reason."""
    faults = []
    for fault in error.errors():
        name = rename(".".join(str(part) for part in fault["loc"]))
        reason = fault["msg"].removeprefix("Value error, ")
        if fault["type"] == "extra_forbidden":
            reason = "not implemented"
        elif fault["type"] == "missing":
            faults.append(f"{name} is missing")
            continue
        faults.append(f"{name}={fault['input']!r:.80}: {reason}" if name else reason)
    return "; ".join(faults)
