rule_files: [../../examples/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - series: nvres_job_state{training_job="llama",run="llama-1",state="hung"}
        values: 0 1 0 1 1 1
      - series: nvres_restarts_total{training_job="llama",run="llama-1",cause="operator"}
        values: 0+1x10
      - series: nvres_restarts_total{training_job="llama",run="llama-1",cause="died"}
        values: 0 0 0 0 0 0 1 2 3 4
      - series: nvres_finding_cost_ratio{training_job="llama",run="llama-1",kind="slow_rank"}
        values: 0.31+0x10
      - series: nvres_job_snapshot_timestamp_seconds{training_job="llama",run="llama-1"}
        values: 0 60 120 120 120 120
      - series: nvres_job_snapshot_timestamp_seconds{training_job="bert",run="bert-1"}
        values: 0+0x5
      - series: nvres_job_state{training_job="bert",run="bert-1",state="finished"}
        values: 1+0x5
    alert_rule_test:
      - {eval_time: 3m, alertname: TrainingJobUnheard, exp_alerts: []}
      - eval_time: 5m
        alertname: TrainingJobUnheard
        exp_alerts:
          - exp_labels: {severity: page, training_job: llama, run: llama-1}
            exp_annotations:
              summary: Nothing is heard of llama, whose nodes may all be gone
              action: nvres status llama-1
      - {eval_time: 2m, alertname: TrainingJobHung, exp_alerts: []}
      - eval_time: 5m
        alertname: TrainingJobHung
        exp_alerts:
          - exp_labels: {severity: page, training_job: llama, run: llama-1, state: hung}
            exp_annotations: {summary: llama stands still, action: nvres stacks llama-1}
      - {eval_time: 5m, alertname: TrainingJobKeepsRestarting, exp_alerts: []}
      - eval_time: 9m
        alertname: TrainingJobKeepsRestarting
        exp_alerts:
          - exp_labels: {severity: page, training_job: llama, run: llama-1}
            exp_annotations:
              summary: llama restarted three times or more in half an hour
              action: nvres report llama-1
      - eval_time: 6m
        alertname: TrainingStraggler
        exp_alerts:
          - exp_labels: {severity: ticket, training_job: llama, run: llama-1, kind: slow_rank}
            exp_annotations:
              summary: A straggler costs llama 31% of each step
              action: nvres top llama-1
