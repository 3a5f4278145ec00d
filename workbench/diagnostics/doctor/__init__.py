"""Is my file right? Checks that need no reference model, and the repair of what they find."""
