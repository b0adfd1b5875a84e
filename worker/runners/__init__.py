"""The two ways to compute a step, and the start-up checks that choose between them."""
