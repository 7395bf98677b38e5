"""Reads tables, cell values and dates as users save them."""
