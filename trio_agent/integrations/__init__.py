"""Optional extras, each built on the public names alone."""
