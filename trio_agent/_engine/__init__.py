"""The agent, its loop, the turn, the model request and the stream."""
