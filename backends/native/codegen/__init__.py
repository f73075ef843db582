"""From loops to machine code. Only numbers, and names that are made here, enter the IR."""
