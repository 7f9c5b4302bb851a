"""The benchmark, and the models that it shares with the tests."""
