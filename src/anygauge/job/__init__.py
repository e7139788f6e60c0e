"""The job schema, its reader and the errors that users see."""
