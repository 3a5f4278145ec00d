"""Is this text gibberish?"""
