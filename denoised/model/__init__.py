"""A model from its files to its pictures. It knows nothing of Redis or HTTP."""
