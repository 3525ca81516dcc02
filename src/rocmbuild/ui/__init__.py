"""Terminal output and plots. Results go to stdout, and progress, notes and errors to stderr."""
