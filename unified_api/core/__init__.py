"""What everything else is built on. It knows no op and no backend."""
