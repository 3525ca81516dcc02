"""Compiling: the toolchain, the lasting compile tree, and calling a build backend."""
