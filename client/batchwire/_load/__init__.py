"""`batchwire load`: many stand-in trainers against a server."""
