"""A GGUF on disk: find it, parse it, read its settings, write it."""
