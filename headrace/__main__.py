"""`python -m headrace`, the same as the `headrace` command."""

from headrace.cli import main

if __name__ == "__main__":
    main()
