"""Samplers as tables, and the one step that applies them to rows."""
