"""Builds: making one, its record, switching between them, and cleaning up."""
