"""Serve a model from a build or a container, and test and measure a running server."""
