"""The wheelhouse: writing builds to it, editing it, and choosing a build from it."""
