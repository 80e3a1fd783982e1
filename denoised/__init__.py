"""A web service for trained diffusion models."""
