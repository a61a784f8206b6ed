"""Lists files and reads byte ranges, in the same way for local disks, buckets and web servers.

Start with base.py, the interface that each kind of storage implements. Formats find files through
files.py, and read them as a `StoredFile` (stored_file.py). `buckets/` and `hub/` have the remote
storage, `containers/` parses file formats that hold many records, and `tables/` reads manifests.
"""
