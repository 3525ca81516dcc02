"""The generator of docs/reference, which scripts/make-docs runs."""
