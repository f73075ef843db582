"""The lowering rules, which turn each op into lazy arrays and steps."""
