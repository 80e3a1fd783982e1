"""The batching engine, and the process that feeds it from the queue."""
