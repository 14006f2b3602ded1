# One case for each rule. The job llama makes it fire, and bert comes close and must not.
rule_files: [../../examples/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - series: nvres_job_state{training_job="llama",run="llama-1",state="hung"}
        values: 0 1 0 1 1 1
      - series: nvres_job_state{training_job="bert",run="bert-1",state="running"}
        values: 1x5
    alert_rule_test:
      - {eval_time: 2m, alertname: TrainingJobHung, exp_alerts: []}
      - {eval_time: 4m, alertname: TrainingJobHung, exp_alerts: []}
      - eval_time: 5m
        alertname: TrainingJobHung
        exp_alerts:
          - exp_labels: {severity: page, training_job: llama, run: llama-1, state: hung}
            exp_annotations: {summary: llama stands still, action: nvres stacks llama-1}

  - interval: 1m
    input_series:
      - series: nvres_job_state{training_job="llama",run="llama-1",state="failed"}
        values: 0 0 1
      - series: nvres_job_state{training_job="bert",run="bert-1",state="finished"}
        values: 1x2
    alert_rule_test:
      - {eval_time: 1m, alertname: TrainingJobFailed, exp_alerts: []}
      - eval_time: 2m
        alertname: TrainingJobFailed
        exp_alerts:
          - exp_labels: {severity: page, training_job: llama, run: llama-1, state: failed}
            exp_annotations: {summary: llama has failed, action: nvres report llama-1}

  - interval: 1m
    input_series:
      - series: nvres_restarts_total{training_job="llama",run="llama-1",cause="died"}
        values: 0x5 1 2 2 2x40
      - series: nvres_restarts_total{training_job="llama",run="llama-1",cause="hang"}
        values: 0x7 1 1x40
      - series: nvres_restarts_total{training_job="bert",run="bert-1",cause="operator"}
        values: 0+1x45
    alert_rule_test:
      - {eval_time: 7m, alertname: TrainingJobKeepsRestarting, exp_alerts: []}
      - eval_time: 9m
        alertname: TrainingJobKeepsRestarting
        exp_alerts:
          - exp_labels: {severity: page, training_job: llama, run: llama-1}
            exp_annotations:
              summary: llama restarted three times or more in half an hour
              action: nvres report llama-1
      - {eval_time: 45m, alertname: TrainingJobKeepsRestarting, exp_alerts: []}

  - interval: 1m
    input_series:
      - series: nvres_job_state{training_job="llama",run="llama-1",state="restarting"}
        values: 1x15
      - series: nvres_job_state{training_job="bert",run="bert-1",state="restarting"}
        values: 1x7 0 1x7
    alert_rule_test:
      - {eval_time: 14m, alertname: TrainingJobStuckRestarting, exp_alerts: []}
      - eval_time: 15m
        alertname: TrainingJobStuckRestarting
        exp_alerts:
          - exp_labels: {severity: page, training_job: llama, run: llama-1, state: restarting}
            exp_annotations:
              summary: llama has been restarting for a quarter of an hour
              action: nvres events llama-1

  - interval: 1m
    input_series:
      - series: nvres_findings{training_job="llama",run="llama-1",kind="diverged"}
        values: 0 1 1
      - series: nvres_findings{training_job="llama",run="llama-1",kind="bad_numbers"}
        values: 0 1 1
      - series: nvres_findings{training_job="bert",run="bert-1",kind="slow_rank"}
        values: 1x2
    alert_rule_test:
      - {eval_time: 1m, alertname: TrainingNumbersWrong, exp_alerts: []}
      - eval_time: 2m
        alertname: TrainingNumbersWrong
        exp_alerts:
          - exp_labels: {severity: page, training_job: llama, run: llama-1, kind: diverged}
            exp_annotations:
              summary: llama trains on wrong numbers (diverged)
              action: nvres explain llama-1
          - exp_labels: {severity: page, training_job: llama, run: llama-1, kind: bad_numbers}
            exp_annotations:
              summary: llama trains on wrong numbers (bad_numbers)
              action: nvres explain llama-1

  - interval: 1m
    input_series:
      - series: nvres_findings{training_job="llama",run="llama-1",kind="memory_growth"}
        values: 1x10
      - series: nvres_findings{training_job="bert",run="bert-1",kind="memory_growth"}
        values: 1x8 0 0
    alert_rule_test:
      - {eval_time: 9m, alertname: TrainingMemoryGrows, exp_alerts: []}
      - eval_time: 10m
        alertname: TrainingMemoryGrows
        exp_alerts:
          - exp_labels: {severity: ticket, training_job: llama, run: llama-1, kind: memory_growth}
            exp_annotations:
              summary: The memory of llama keeps growing
              action: nvres explain llama-1

  - interval: 1m
    input_series:
      - series: nvres_finding_cost_ratio{training_job="llama",run="llama-1",kind="stall"}
        values: 0.2x10
      - series: nvres_finding_cost_ratio{training_job="bert",run="bert-1",kind="job_slowdown"}
        values: 0.08x10
    alert_rule_test:
      - {eval_time: 9m, alertname: TrainingJobSlowedDown, exp_alerts: []}
      - eval_time: 10m
        alertname: TrainingJobSlowedDown
        exp_alerts:
          - exp_labels: {severity: ticket, training_job: llama, run: llama-1, kind: stall}
            exp_annotations:
              summary: llama loses 20% of each step (stall)
              action: nvres explain llama-1

  - interval: 1m
    input_series:
      - series: nvres_finding_cost_ratio{training_job="llama",run="llama-1",kind="slow_rank"}
        values: 0.31x6
      - series: nvres_finding_cost_ratio{training_job="bert",run="bert-1",kind="slow_rank"}
        values: 0.08x6
      - series: nvres_finding_cost_ratio{training_job="bert",run="bert-1",kind="uneven_work"}
        values: 0.31x6
    alert_rule_test:
      - {eval_time: 4m, alertname: TrainingStraggler, exp_alerts: []}
      - eval_time: 6m
        alertname: TrainingStraggler
        exp_alerts:
          - exp_labels: {severity: ticket, training_job: llama, run: llama-1, kind: slow_rank}
            exp_annotations:
              summary: A straggler costs llama 31% of each step
              action: nvres top llama-1

  - interval: 1m
    input_series:
      - series: nvres_findings{training_job="llama",run="llama-1",kind="unhealthy"}
        values: 0 2 2
      - series: nvres_findings{training_job="bert",run="bert-1",kind="unhealthy"}
        values: 0 1 0
    alert_rule_test:
      - {eval_time: 1m, alertname: TrainingRankUnhealthy, exp_alerts: []}
      - eval_time: 2m
        alertname: TrainingRankUnhealthy
        exp_alerts:
          - exp_labels: {severity: ticket, training_job: llama, run: llama-1, kind: unhealthy}
            exp_annotations:
              summary: A health check fails in llama
              action: nvres status llama-1

  - interval: 1m
    input_series:
      - series: nvres_job_snapshot_timestamp_seconds{training_job="llama",run="llama-1"}
        values: 0 60 120 120 120 120
      - series: nvres_job_snapshot_timestamp_seconds{training_job="bert",run="bert-1"}
        values: 0x5
      - series: nvres_job_state{training_job="bert",run="bert-1",state="finished"}
        values: 1x5
    alert_rule_test:
      - {eval_time: 3m, alertname: TrainingJobUnheard, exp_alerts: []}
      - eval_time: 5m
        alertname: TrainingJobUnheard
        exp_alerts:
          - exp_labels: {severity: page, training_job: llama, run: llama-1}
            exp_annotations:
              summary: Nothing is heard of llama, whose nodes may all be gone
              action: nvres status llama-1

  - interval: 1m
    input_series:
      - series: up{job="nvres",instance="head:9411"}
        values: 1 0 0 0
      - series: up{job="another",instance="head:9100"}
        values: 0x3
    alert_rule_test:
      - {eval_time: 2m, alertname: NvresCollectorDown, exp_alerts: []}
      - eval_time: 3m
        alertname: NvresCollectorDown
        exp_alerts:
          - exp_labels: {severity: page, job: nvres, instance: "head:9411"}
            exp_annotations:
              summary: nvres at head:9411 is down; if that is a collector, its jobs cannot restart
              action: Start it again on the same host and port
