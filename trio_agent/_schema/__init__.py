"""Validators: JSON Schema, functions, `parse()` and `safe_parse()` objects, and Python types."""
