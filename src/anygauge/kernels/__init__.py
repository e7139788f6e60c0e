"""One operation per file, each with a portable path and a fast one."""
