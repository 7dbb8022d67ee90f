"""Score a model with some of its activations or weights replaced."""
