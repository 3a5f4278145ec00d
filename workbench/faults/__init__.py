"""Porting mistakes, as values that transform a model."""
