# Run with `promtool test rules alerts_test.yml`.
rule_files:
  - alerts.yml
evaluation_interval: 1m

tests:
  - name: a stall fires, and workers busy with three-minute jobs do not
    interval: 1m
    input_series:
      - series: 'glasspool_queue_stalled_seconds{instance="a", pool="mail"}'
        values: 0+60x12
      - series: 'glasspool_queue_stalled_seconds{instance="a", pool="busy"}'
        values: 0 60 120 180 0 60 120 180 0 60 120 180 0
    alert_rule_test:
      - {alertname: GlasspoolStalled, eval_time: 3m, exp_alerts: []}
      - alertname: GlasspoolStalled
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, pool: mail}
            exp_annotations:
              summary: Pool mail on a has work queued and starts none.
              description: >-
                Every worker is probably stuck. Run `glasspool jobs` there to see on what, and
                give that task an attempt_timeout.

  - name: steady growth fires, and one batch or a deep level queue does not
    interval: 1m
    input_series:
      - series: 'glasspool_queue_depth{instance="a", pool="mail"}'
        values: 0+20x40
      - series: 'glasspool_queue_depth{instance="a", pool="batch"}'
        values: 0x5 100000-100x34
      - series: 'glasspool_queue_depth{instance="a", pool="level"}'
        values: 5000x40
    alert_rule_test:
      - {alertname: GlasspoolBacklogGrowing, eval_time: 10m, exp_alerts: []}
      - {alertname: GlasspoolBacklogGrowing, eval_time: 15m, exp_alerts: []}
      - alertname: GlasspoolBacklogGrowing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, pool: mail}
            exp_annotations:
              summary: The queue of pool mail on a keeps growing.
              description: >-
                Jobs arrive faster than they finish. If every worker is busy, add some with
                `glasspool resize`. If not, look for a pause or a limit in `glasspool top`.

  - name: an ageing job fires, and a steady short wait does not
    interval: 1m
    input_series:
      - series: 'glasspool_queue_oldest_age_seconds{instance="a", pool="mail"}'
        values: 0+60x20
      - series: 'glasspool_queue_oldest_age_seconds{instance="a", pool="steady"}'
        values: 120x20
    alert_rule_test:
      - {alertname: GlasspoolOldestJobTooOld, eval_time: 12m, exp_alerts: []}
      - alertname: GlasspoolOldestJobTooOld
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, pool: mail}
            exp_annotations:
              summary: A job has waited over 10 minutes in pool mail on a.
              description: >-
                Run `glasspool top` there. Resume the pool if it is paused, raise the limit that
                holds the job, or add workers.

  - name: a queue full of waiting and backed-off jobs fires, and a roomy, unbounded or direct one does not
    interval: 1m
    input_series:
      - series: 'glasspool_queue_depth{instance="a", pool="mail"}'
        values: 50x30
      - series: 'glasspool_jobs_scheduled{instance="a", pool="mail"}'
        values: 45x30
      - series: 'glasspool_jobs_in_flight{instance="a", pool="mail"}'
        values: 8x30
      - series: 'glasspool_workers_max{instance="a", pool="mail"}'
        values: 8x30
      - series: 'glasspool_queue_capacity{instance="a", pool="mail"}'
        values: 100x30
      - series: 'glasspool_queue_depth{instance="a", pool="roomy"}'
        values: 50x30
      - series: 'glasspool_jobs_scheduled{instance="a", pool="roomy"}'
        values: 0x30
      - series: 'glasspool_jobs_in_flight{instance="a", pool="roomy"}'
        values: 8x30
      - series: 'glasspool_workers_max{instance="a", pool="roomy"}'
        values: 8x30
      - series: 'glasspool_queue_capacity{instance="a", pool="roomy"}'
        values: 100x30
      - series: 'glasspool_queue_depth{instance="a", pool="unbounded"}'
        values: 9000x30
      - series: 'glasspool_jobs_scheduled{instance="a", pool="unbounded"}'
        values: 0x30
      - series: 'glasspool_jobs_in_flight{instance="a", pool="unbounded"}'
        values: 8x30
      - series: 'glasspool_workers_max{instance="a", pool="unbounded"}'
        values: 8x30
      - series: 'glasspool_queue_capacity{instance="a", pool="unbounded"}'
        values: Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf
      - series: 'glasspool_queue_depth{instance="a", pool="direct"}'
        values: 1x30
      - series: 'glasspool_jobs_scheduled{instance="a", pool="direct"}'
        values: 0x30
      - series: 'glasspool_jobs_in_flight{instance="a", pool="direct"}'
        values: 8x30
      - series: 'glasspool_workers_max{instance="a", pool="direct"}'
        values: 8x30
      - series: 'glasspool_queue_capacity{instance="a", pool="direct"}'
        values: 0x30
    alert_rule_test:
      - {alertname: GlasspoolQueueNearlyFull, eval_time: 5m, exp_alerts: []}
      - alertname: GlasspoolQueueNearlyFull
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, pool: mail}
            exp_annotations:
              summary: The queue of pool mail on a is over 90% full.
              description: >-
                Producers will block or get QueueFull. Add workers with `glasspool resize`, slow
                the producers, or raise max_queue.

  - name: steady deaths fire, and a single one or a tiny share does not
    interval: 1m
    input_series:
      - series: 'glasspool_dead_letters_total{instance="a", pool="mail", task="send"}'
        values: 0+2x20
      - series: 'glasspool_jobs_succeeded_total{instance="a", pool="mail", task="send"}'
        values: 0+20x20
      - series: 'glasspool_dead_letters_total{instance="a", pool="mail", task="once"}'
        values: 0x5 1x14
      - series: 'glasspool_jobs_succeeded_total{instance="a", pool="mail", task="once"}'
        values: 0x20
      - series: 'glasspool_dead_letters_total{instance="a", pool="mail", task="huge"}'
        values: 0+2x20
      - series: 'glasspool_jobs_succeeded_total{instance="a", pool="mail", task="huge"}'
        values: 0+9000x20
    alert_rule_test:
      - {alertname: GlasspoolDeadLettersRising, eval_time: 3m, exp_alerts: []}
      - alertname: GlasspoolDeadLettersRising
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, pool: mail, task: send}
            exp_annotations:
              summary: Jobs of send in pool mail on a are failing for good.
              description: >-
                Read their errors with `glasspool dead`, fix the cause, then run `glasspool
                replay`.

  - name: retrying half the attempts fires, and a small share or a trickle does not
    interval: 1m
    input_series:
      - series: 'glasspool_retries_total{instance="a", pool="mail", task="send"}'
        values: 0+300x20
      - series: 'glasspool_job_run_seconds_count{instance="a", pool="mail", task="send"}'
        values: 0+600x20
      - series: 'glasspool_retries_total{instance="a", pool="mail", task="flaky"}'
        values: 0+60x20
      - series: 'glasspool_job_run_seconds_count{instance="a", pool="mail", task="flaky"}'
        values: 0+600x20
      - series: 'glasspool_retries_total{instance="a", pool="mail", task="rare"}'
        values: 0+1x20
      - series: 'glasspool_job_run_seconds_count{instance="a", pool="mail", task="rare"}'
        values: 0+1x20
    alert_rule_test:
      - {alertname: GlasspoolRetryStorm, eval_time: 5m, exp_alerts: []}
      - alertname: GlasspoolRetryStorm
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, pool: mail, task: send}
            exp_annotations:
              summary: Over 30% of the attempts of send in pool mail on a end in a retry.
              description: >-
                Something it calls is failing or throttling. Read the errors with `glasspool
                events`, and ease off with `glasspool rate` or `glasspool pause` until it
                recovers.

  - name: a stuck thread fires, and one that returns does not
    interval: 1m
    input_series:
      - series: 'glasspool_workers_overdue{instance="a", pool="mail"}'
        values: 1x10
      - series: 'glasspool_workers_overdue{instance="a", pool="late"}'
        values: 0 0 0 0 0 0 1 1 0 1 1
    alert_rule_test:
      - {alertname: GlasspoolWorkersOverdue, eval_time: 3m, exp_alerts: []}
      - alertname: GlasspoolWorkersOverdue
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, pool: mail}
            exp_annotations:
              summary: Pool mail on a has threads stuck in jobs that timed out.
              description: >-
                Find the jobs with `glasspool jobs`, and put a timeout on the call that they block
                in. Only a restart frees a thread that never returns.

  - name: a frozen process fires, and a missed read does not
    interval: 1m
    input_series:
      - series: 'glasspool_exporter_processes_unresponsive{instance="a"}'
        values: 1x10
      - series: 'glasspool_exporter_processes_unresponsive{instance="b"}'
        values: 0x9 1
    alert_rule_test:
      - {alertname: GlasspoolProcessUnresponsive, eval_time: 3m, exp_alerts: []}
      - alertname: GlasspoolProcessUnresponsive
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: The exporter on a cannot read a process.
              description: >-
                The process is frozen or runs another version of glasspool, so its figures are
                stale. The exporter's /healthz gives its pid. Resume or restart it.

  - name: a lost server fires, and a restart does not
    interval: 1m
    input_series:
      - series: 'glasspool_stream_connected{instance="a", pool="mail", stream="jobs", group="g"}'
        values: 0x10
      - series: 'glasspool_stream_connected{instance="b", pool="mail", stream="jobs", group="g"}'
        values: 1x8 0 0
    alert_rule_test:
      - {alertname: GlasspoolStreamDisconnected, eval_time: 3m, exp_alerts: []}
      - alertname: GlasspoolStreamDisconnected
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, pool: mail, stream: jobs, group: g}
            exp_annotations:
              summary: Pool mail on a is not reading stream jobs.
              description: >-
                Its consumer has lost Redis. Read the error with `glasspool events`, and check
                Redis and the network.

  - name: growing lag fires once for the group, and shrinking lag does not
    interval: 1m
    input_series:
      - series: 'glasspool_stream_lag{instance="a", pool="mail", stream="jobs", group="g"}'
        values: 0+20x30
      - series: 'glasspool_stream_lag{instance="b", pool="mail", stream="jobs", group="g"}'
        values: 0+20x30
      - series: 'glasspool_stream_lag{instance="a", pool="mail", stream="old", group="g"}'
        values: 9000-20x30
    alert_rule_test:
      - {alertname: GlasspoolStreamLagGrowing, eval_time: 10m, exp_alerts: []}
      - alertname: GlasspoolStreamLagGrowing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, pool: mail, stream: jobs, group: g}
            exp_annotations:
              summary: Group g keeps falling behind on stream jobs.
              description: >-
                Entries arrive faster than they are handled. Start more consumers, or add workers
                with `glasspool resize`.

  - name: a stuck pool fires, and one whose thread comes back does not
    interval: 1m
    input_series:
      - series: 'glasspool_stuck{instance="a", pool="mail"}'
        values: 0 0 1x8
      - series: 'glasspool_stuck{instance="a", pool="brief"}'
        values: 0 1 0 1 0 1 0 1 0
    alert_rule_test:
      - {alertname: GlasspoolStuck, eval_time: 1m, exp_alerts: []}
      - alertname: GlasspoolStuck
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, pool: mail}
            exp_annotations:
              summary: Pool mail on a has no usable worker.
              description: >-
                Its threads hang in jobs that timed out. See where with `glasspool jobs
                --stacks`, put a timeout on that call, and restart the process.

  - name: a breaker that stays open fires, and a short outage does not
    interval: 1m
    input_series:
      - series: 'glasspool_breakers_open{instance="a", pool="mail", task="send"}'
        values: 0 2x12
      - series: 'glasspool_breakers_open{instance="a", pool="mail", task="brief"}'
        values: 0x5 1x3 0x5
    alert_rule_test:
      - {alertname: GlasspoolBreakerOpen, eval_time: 4m, exp_alerts: []}
      - alertname: GlasspoolBreakerOpen
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, pool: mail, task: send}
            exp_annotations:
              summary: A breaker holds jobs of send in pool mail on a.
              description: >-
                What they call is down, and `glasspool top` shows its last error. The jobs wait
                until it is back, and start to die after the breaker's give_up_after.

  - name: a collapsed limit with jobs waiting fires, and an idle or always low one does not
    interval: 1m
    input_series:
      - series: 'glasspool_concurrency_limit{instance="a", pool="mail", task="send"}'
        values: 40x60 2x30
      - series: 'glasspool_concurrency_limit{instance="a", pool="mail", task="low"}'
        values: 2x90
      - series: 'glasspool_queue_depth{instance="a", pool="mail"}'
        values: 500x90
      - series: 'glasspool_concurrency_limit{instance="a", pool="idle", task="send"}'
        values: 40x60 2x30
      - series: 'glasspool_queue_depth{instance="a", pool="idle"}'
        values: 0x90
    alert_rule_test:
      - {alertname: GlasspoolConcurrencyCollapsed, eval_time: 65m, exp_alerts: []}
      - alertname: GlasspoolConcurrencyCollapsed
        eval_time: 75m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, pool: mail, task: send}
            exp_annotations:
              summary: The automatic limit of send in pool mail on a has collapsed.
              description: >-
                What it calls takes far fewer calls at once than it did, and jobs wait. Look at
                that service, since more workers will not help.

  - name: a lost store fires, and a blip does not
    interval: 1m
    input_series:
      - series: 'glasspool_store_connected{instance="a", pool="mail", store="jobs.db"}'
        values: 1 1 0x8
      - series: 'glasspool_store_connected{instance="a", pool="blip", store="jobs.db"}'
        values: 1x4 0 1x4
    alert_rule_test:
      - {alertname: GlasspoolStoreDisconnected, eval_time: 1m, exp_alerts: []}
      - alertname: GlasspoolStoreDisconnected
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, pool: mail, store: jobs.db}
            exp_annotations:
              summary: Pool mail on a cannot use its store.
              description: >-
                Pushes raise until it can. Read the error with `glasspool events`, and check the disk or the server.

  - name: a growing stored backlog fires once for two processes, and their growth is not added
    interval: 1m
    input_series:
      - series: 'glasspool_store_ready{instance="a", pool="mail", store="jobs.db"}'
        values: 0+20x40
      - series: 'glasspool_store_ready{instance="b", pool="mail", store="jobs.db"}'
        values: 0+20x40
      - series: 'glasspool_store_ready{instance="a", pool="slow", store="jobs.db"}'
        values: 0+4x40
      - series: 'glasspool_store_ready{instance="b", pool="slow", store="jobs.db"}'
        values: 0+4x40
    alert_rule_test:
      - {alertname: GlasspoolStoredBacklogGrowing, eval_time: 10m, exp_alerts: []}
      - alertname: GlasspoolStoredBacklogGrowing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, pool: mail, store: jobs.db}
            exp_annotations:
              summary: The stored backlog of pool mail keeps growing.
              description: >-
                Jobs arrive faster than they finish. Start more processes with `glasspool
                consume`, or look for a pause or a limit in `glasspool top`.

  - name: an ageing stored job fires once for two processes, and a steady wait does not
    interval: 1m
    input_series:
      - series: 'glasspool_store_oldest_age_seconds{instance="a", pool="mail", store="jobs.db"}'
        values: 0+60x20
      - series: 'glasspool_store_oldest_age_seconds{instance="b", pool="mail", store="jobs.db"}'
        values: 0+60x20
      - series: 'glasspool_store_oldest_age_seconds{instance="a", pool="steady", store="jobs.db"}'
        values: 400x20
      - series: 'glasspool_store_oldest_age_seconds{instance="b", pool="steady", store="jobs.db"}'
        values: 400x20
    alert_rule_test:
      - {alertname: GlasspoolStoredJobTooOld, eval_time: 12m, exp_alerts: []}
      - alertname: GlasspoolStoredJobTooOld
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, pool: mail, store: jobs.db}
            exp_annotations:
              summary: A stored job of pool mail has been due for over 10 minutes.
              description: >-
                Check that some process takes its jobs and declares its task: `glasspool stats
                --store` counts the undeclared ones.

  - name: an overdue schedule fires once for two processes, unless it is paused or only one lags
    interval: 1m
    input_series:
      - series: 'glasspool_schedule_next_run_timestamp_seconds{instance="a", pool="mail", store="jobs.db", task="sweep"}'
        values: 120x10
      - series: 'glasspool_schedule_next_run_timestamp_seconds{instance="b", pool="mail", store="jobs.db", task="sweep"}'
        values: 120x10
      - series: 'glasspool_task_paused{instance="a", pool="mail", task="sweep"}'
        values: 0x10
      - series: 'glasspool_schedule_next_run_timestamp_seconds{instance="a", pool="mail", store="jobs.db", task="punctual"}'
        values: 30+60x10
      - series: 'glasspool_schedule_next_run_timestamp_seconds{instance="b", pool="mail", store="jobs.db", task="punctual"}'
        values: 30x10
      - series: 'glasspool_schedule_next_run_timestamp_seconds{instance="a", pool="mail", store="jobs.db", task="held"}'
        values: 120x10
      - series: 'glasspool_task_paused{instance="a", pool="mail", task="held"}'
        values: 1x10
    alert_rule_test:
      - {alertname: GlasspoolScheduleOverdue, eval_time: 4m, exp_alerts: []}
      - alertname: GlasspoolScheduleOverdue
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, pool: mail, store: jobs.db, task: sweep}
            exp_annotations:
              summary: Periodic task sweep of pool mail is overdue.
              description: >-
                Either its last job is unfinished, or no process that declares it is running:
                `glasspool top --store` shows both.

  - name: a forgotten pause fires once for two processes, and a short one does not
    interval: 1m
    input_series:
      - series: 'glasspool_task_paused{instance="a", pool="mail", task="send"}'
        values: 1x70
      - series: 'glasspool_task_paused{instance="b", pool="mail", task="send"}'
        values: 1x70
      - series: 'glasspool_task_paused{instance="a", pool="mail", task="brief"}'
        values: 1x30 0x40
    alert_rule_test:
      - {alertname: GlasspoolTaskPaused, eval_time: 50m, exp_alerts: []}
      - alertname: GlasspoolTaskPaused
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: warning, pool: mail, task: send}
            exp_annotations:
              summary: Task send of pool mail has been paused for an hour.
              description: >-
                A stored pause outlasts restarts. Lift it with `glasspool resume --task`.

  - name: a consumer that takes nothing fires, and one with long jobs does not
    interval: 1m
    input_series:
      - series: 'glasspool_stream_stalled_seconds{instance="a", pool="mail", stream="jobs", group="g"}'
        values: 0+60x12
      - series: 'glasspool_stream_stalled_seconds{instance="a", pool="busy", stream="jobs", group="g"}'
        values: 0 60 120 180 0 60 120 180 0 60 120
    alert_rule_test:
      - {alertname: GlasspoolStreamStalled, eval_time: 3m, exp_alerts: []}
      - alertname: GlasspoolStreamStalled
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, pool: mail, stream: jobs, group: g}
            exp_annotations:
              summary: Pool mail on a takes nothing from stream jobs.
              description: >-
                It reaches Redis and entries wait. Run `glasspool top` there to see whether its
                workers hang or its jobs fail.
