"""PyTorch functions and modules. Imported only for `engine="torch"`."""
