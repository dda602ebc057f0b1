"""One reader a file. Each has a `NAME`, `matches(value)` and `to_trajectory(value, id=)`."""
