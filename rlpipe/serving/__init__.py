"""The champion in service. Nothing here imports torch or Prefect."""
