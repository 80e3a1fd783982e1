"""Fitting few-step tables to a model, and checking that it can follow them."""
