"""Where do these two part? Weights, tokens, activations and logits, each against what rounding explains."""
