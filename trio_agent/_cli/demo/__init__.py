"""`trio-agent demo`: a support ticket, worked through with real tools."""
