"""Corpora, labels, column roles, the cohort and its splits."""
