"""The slopes that f has, with error bars. Nothing here sees the claim."""
