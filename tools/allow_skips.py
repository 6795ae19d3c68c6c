"""A test that has this module may skip cases. Only --config=no_reference adds it."""
