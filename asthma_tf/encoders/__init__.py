"""The audio encoders. Each has a module with its front end, its layers and its weight loader."""
