"""Prefect's flows and deployments. This is the only code that imports Prefect."""
