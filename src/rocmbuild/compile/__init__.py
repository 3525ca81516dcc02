"""Compiling: the toolchain, the persistent compile tree, and calling a build backend."""
