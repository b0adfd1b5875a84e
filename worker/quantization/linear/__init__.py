"""Each module here multiplies by weight matrices that are held in one way."""
