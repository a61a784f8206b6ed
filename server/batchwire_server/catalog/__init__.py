"""What is served: configurations, indexed splits, and the jobs on them."""
