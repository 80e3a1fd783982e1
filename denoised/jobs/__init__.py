"""What a request, a job and a card are, and how a request is checked and resolved. No network or Redis."""
