"""The stateless functions of `ua.nn`, and the ops behind them.

The network layers, which hold weights and call these functions, are in `unified_api/modules/`.
"""
