"""Questions about a model: is its text gibberish, is its file right, and where does an engine go wrong?"""
