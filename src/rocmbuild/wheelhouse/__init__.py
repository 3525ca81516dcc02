"""The wheelhouse: writing builds to it, its index, and installing from it."""
