"""`gg.checked`, `gg.checked_grad` and `gg.checked_value_and_grad`."""
