"""A run as one self-contained HTML page."""

from ._page import render_trace as render_trace
