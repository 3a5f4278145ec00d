"""Anything that runs a model, behind one face: ours, PyTorch, llama.cpp, a server, a function, or what one saved."""
