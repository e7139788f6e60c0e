"""Where each parameter's pieces live."""
