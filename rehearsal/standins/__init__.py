"""Substitutes for what a machine with no AMD GPU or no vendor index cannot have."""
