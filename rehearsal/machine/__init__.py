"""The machine that a rehearsal runs on: a Debian root, and a Python with rocmbuild in it."""
