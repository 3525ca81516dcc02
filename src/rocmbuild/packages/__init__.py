"""Python packages: uv, indexes, downloads, and the resolver that pins them."""
