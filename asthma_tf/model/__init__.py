"""The network around an encoder: preprocessing, pooling, heads, losses and the traced inference graph."""
