# Retraining on a Prefect work pool. Its workers need prmflow, and this folder under the same path. In this folder:
#   prefect work-pool create prmflow --type process
#   prefect deploy --all
#   prefect worker start --pool prmflow
deployments:
  - name: retrain  # Give each workspace on one server a name of its own.
    entrypoint: prmflow.flows.retrain:retrain
    parameters:
      root: "{{ $PWD }}"
    schedules:
      - cron: "0 2 * * 1"
        timezone: UTC
    work_pool:
      name: prmflow
    pull:
      - prefect.deployments.steps.set_working_directory:
          directory: "{{ $PWD }}"
