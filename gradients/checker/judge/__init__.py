"""Whether the claimed slopes are the measured ones, and how small an error would show."""
