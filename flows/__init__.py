"""Prefect tasks and flows. No other code imports Prefect."""
