"""The halimede command: one file per subcommand."""
