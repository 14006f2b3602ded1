"""Each module wraps one private part of torch, and has a test that fails when torch changes it."""
