"""Prefect's flows and deployments. This is the only code that imports Prefect."""

import os

# Prefect's client reports usage from the moment that it is imported.
os.environ.setdefault("DO_NOT_TRACK", "1")
