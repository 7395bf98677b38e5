"""Fits models to examples: the linear probe, gradient descent, and the feature cache that both use."""
