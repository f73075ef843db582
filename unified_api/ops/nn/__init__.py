"""The ops and functions of neural networks. The layers that hold weights are in `modules/`."""
