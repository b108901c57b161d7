# `make up` deploys these. They run from the installed package, so there is nothing to pull.
name: rlpipe
pull: []

definitions:
  work_pool: &pool
    name: rlpipe
    job_variables:
      env:
        PREFECT_FLOWS_HEARTBEAT_FREQUENCY: "30"

deployments:
  - name: default
    entrypoint: rlpipe.flows.pipeline.offline_to_online
    work_pool: *pool

  # For a pipeline of your own, `rlpipe deploy` makes a deployment that is pinned to it.
  - name: default
    entrypoint: rlpipe.flows.pipeline.retrain
    work_pool: *pool
    concurrency_limit:
      limit: 1
      collision_strategy: CANCEL_NEW
    schedules:
      - cron: "0 3 * * *"
        timezone: UTC
        active: false

  - name: default
    entrypoint: rlpipe.flows.sweep.sweep
    work_pool: *pool
