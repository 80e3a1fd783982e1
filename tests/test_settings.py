"""Settings as people type them."""

import pytest

from denoised.errors import UserError
from denoised.settings import misspelt_variables, read_settings


@pytest.mark.parametrize("size", ["20GB", "20 gb", "20G", "20000000000", "20,000,000,000", "20_000_000_000"])
def test_sizes(monkeypatch, size):
    monkeypatch.setenv("DENOISED_MAX_STORED_BYTES", size)
    assert read_settings().max_stored_bytes == 20e9


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("DENOISED_MAX_STORED_BYTES", "1,5GB"),
        ("DENOISED_MAX_STORED_BYTES", "0"),
        ("DENOISED_WEBHOOK_HOSTS", "https://hooks.example"),
        ("DENOISED_WEBHOOK_HOSTS", "one.example two.example"),
        ("DENOISED_WEBHOOK_HOSTS", "hooks.example:70000"),
    ],
)
def test_a_bad_value_names_its_variable(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(UserError, match=variable):
        read_settings()


def test_a_misspelt_variable_is_found(monkeypatch):
    for name in ("DENOISED_RESULT_URL", "DENOISED_API_KEY", "DENOISED_SERVICE_HOST"):
        monkeypatch.setenv(name, "")
    assert misspelt_variables() == {"DENOISED_RESULT_URL": "DENOISED_RESULTS_URL"}
