"""Models and their training, on variables and trees. Guards read this code as they do a user's."""
