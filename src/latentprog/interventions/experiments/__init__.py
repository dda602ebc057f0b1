"""What monitoring buys, and what steering and patching change. Each ends in a result."""
