"""Settings, their defaults, flags, and the registry of encoders and objectives."""
