"""Is my engine right? Replays what it printed under each known fault, and sees which would have printed the same."""
