"""The C kernel, and its Python face: JPEG windows, resizing, cropping and mirroring."""
