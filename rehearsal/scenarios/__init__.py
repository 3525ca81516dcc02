"""The subcommands of scripts/rehearse. Each has `add_arguments(parser)` and `run(options)`."""
