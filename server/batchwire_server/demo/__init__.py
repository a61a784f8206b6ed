"""The demo's data and model."""
