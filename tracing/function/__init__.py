"""`function`: its cache, its keys and guards, and the modes that switch it on and off."""
