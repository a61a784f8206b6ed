"""The steps at the end of a pipeline, which run in the client."""
