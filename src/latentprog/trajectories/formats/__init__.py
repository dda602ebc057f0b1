"""One reader a file. Each has a `NAME`, `matches(value)` and `to_trajectory(value, id=)`.

`to_trajectory` gives None for a log that holds no conversation.
"""
