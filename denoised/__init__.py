"""Pictures from trained diffusion models: a web service, and `load` for notebooks and scripts."""

from denoised.errors import UserError
lazy from denoised.library import Model, Withheld, load  # torch takes seconds to import, and the API's image lacks it.

__all__ = ["Model", "UserError", "Withheld", "load"]
