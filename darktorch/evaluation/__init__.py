"""Scoring detections against a split. Only `predict` knows that there is a model."""
