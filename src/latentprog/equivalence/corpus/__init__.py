"""Programs in several languages: reading, anonymising, validating and running them."""
