"""Clips from video files. Only `decode` may be imported without the video extra."""
