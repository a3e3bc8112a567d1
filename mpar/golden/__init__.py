"""Golden packs: everything that a training step computes, whole, for checking another stack against."""
