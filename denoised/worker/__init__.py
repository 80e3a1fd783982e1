"""The scheduler, the engine that steps what it picks, and the loop that connects them to the queue."""
