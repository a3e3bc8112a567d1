"""Silent errors that real training stacks have shipped, each planted in mpar from outside."""
