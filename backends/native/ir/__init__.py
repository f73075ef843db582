"""The intermediate representations that the other stages hand to each other."""
