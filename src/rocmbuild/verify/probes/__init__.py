"""Scripts for the target environment. run.py calls them, and none imports rocmbuild."""
