"""The client behind `denoised generate`."""
