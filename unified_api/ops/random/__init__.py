"""Random numbers: the `Generator`, its source of bits, and the distributions."""
