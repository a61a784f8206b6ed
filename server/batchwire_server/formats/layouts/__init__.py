"""Evidence that a tree of images is not simply a folder per class.

`survey` holds what indexing has seen, `tables`, `pairs` and `folders` each look for one kind of
evidence in it, and `guard` turns the first that is found into a refusal.
"""
