"""The subcommands of `headrace`. Each imports what is slow only when it runs."""
