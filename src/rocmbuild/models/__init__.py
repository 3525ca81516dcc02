"""Models: their recipes, what their files say, and the hub that they come from."""
