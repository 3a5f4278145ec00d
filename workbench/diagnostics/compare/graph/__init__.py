"""Compares a graph of llama.cpp with a reference of any architecture, by content and with no table of names."""
