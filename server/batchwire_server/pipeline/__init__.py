"""From a job to a plan: which samples come in what order, and through which steps."""
