"""Making builds, recording them, switching between them, and cleaning up."""
