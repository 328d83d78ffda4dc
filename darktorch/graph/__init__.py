"""Model files as data. Nothing here imports torch."""
