"""Writes SavedModel and LiteRT exports, and scores audio with them."""
