"""The user's own llama.cpp: a build that is run, or what its tools have written."""
