"""What each quantization of a model costs, and where."""
