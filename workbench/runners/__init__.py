"""Other programs, as a side to compare with or an engine to question."""
