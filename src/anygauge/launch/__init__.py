"""Starting ranks, and being one."""
