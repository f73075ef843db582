"""What a backward pass needs to know about its tensors."""
