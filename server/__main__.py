"""`python -m server` runs the `tokenwell` command."""

from server.cli import main

if __name__ == "__main__":
    main()
