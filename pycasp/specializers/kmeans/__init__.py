"""k-means: a component of its own, and where GMMs start."""
