"""The HTTP routes, a router for each topic. `app.main` includes them."""
