"""Metrics, their variance and their confidence intervals."""
