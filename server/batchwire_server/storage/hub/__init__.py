"""`Storage` for dataset repositories on the Hugging Face Hub.

Start with `HubRepository` in hub_repository.py, which is one repository at one commit.
pinned_revisions.py turns a branch or tag into that commit, commit_tree.py lists its files, and
downloads.py reads them. Requests go through hub_requests.py, which obeys rate_limits.py.
"""
