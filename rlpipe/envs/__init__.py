"""Making, identifying and stepping environments."""
