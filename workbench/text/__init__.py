"""Text to token ids and back, chat templates, and the split of thinking from the answer."""
