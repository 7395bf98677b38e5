"""The run directory, cross-validation, and the implementation of each command."""
