"""Documents from files and TFDS."""
