"""What each command of `tokenwell` does."""
