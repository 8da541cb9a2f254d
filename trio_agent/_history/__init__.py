"""Ready-made `shape_history` hooks. They use only what any such hook is given."""
