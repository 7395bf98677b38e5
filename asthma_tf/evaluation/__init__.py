"""Baselines, confounder checks and findings for a model's scores. Nothing here imports TensorFlow."""
