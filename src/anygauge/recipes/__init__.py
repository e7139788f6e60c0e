"""Ready jobs, to edit and run."""
