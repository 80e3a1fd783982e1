"""FastAPI routes and the playground page. Never imports torch."""
