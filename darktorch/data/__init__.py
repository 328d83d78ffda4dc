"""Datasets: reading, checking, caching and augmenting them. Only `batches` needs torch."""
