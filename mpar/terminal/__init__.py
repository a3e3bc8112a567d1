"""What the commands share: the parser, tables and progress."""
