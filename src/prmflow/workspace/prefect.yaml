# Retraining on a Prefect work pool. Its workers need prmflow, and this folder under the same path. In this folder:
#   prefect work-pool create prmflow --type process
#   prefect deploy --all
#   prefect worker start --pool prmflow
build:
  - prmflow.flows.schedule.pool_deployment:  # This folder's path, and a name made from it.
      id: workspace
deployments:
  - name: "{{ workspace.name }}"
    entrypoint: prmflow.flows.retrain:retrain
    parameters:
      root: "{{ workspace.root }}"
    schedules:
      - cron: "0 2 * * 1"
        timezone: UTC
    concurrency_limit: 1  # A run waits for the one before it.
    work_pool:
      name: prmflow
    pull:
      - prefect.deployments.steps.set_working_directory:
          directory: "{{ workspace.root }}"
