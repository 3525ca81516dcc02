"""Scripts for the target environment. Each has a `probe` function; none imports rocmbuild."""
