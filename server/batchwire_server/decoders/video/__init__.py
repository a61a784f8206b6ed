"""Any frames of a video, exactly as a plain decode from its start gives them.

PyAV is imported where it is used, so that only processes that read videos load FFmpeg.
"""
