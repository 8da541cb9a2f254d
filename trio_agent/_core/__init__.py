"""Values, errors, the run's state machine, and the client and store protocols."""
