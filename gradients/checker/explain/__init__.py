"""From a wrong slope to the mistake, and to the op that makes it."""
