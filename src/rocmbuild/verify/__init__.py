"""The checks of a build, and the probes that they run in the target environment."""
