"""Code mode: the toolset, the stubs that the model reads, and the running of its scripts."""
