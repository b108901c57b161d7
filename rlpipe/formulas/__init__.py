"""Formulas over a table's columns, such as the reward."""
