# The thresholds suit jobs that take seconds. docs/grafana.md says when to change them.
groups:
  - name: glasspool
    rules:
      - alert: GlasspoolStalled
        expr: glasspool_queue_stalled_seconds > 240
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: Pool {{ $labels.pool }} on {{ $labels.instance }} has work queued and starts none.
          description: >-
            Every worker is probably stuck. Run `glasspool jobs` there to see on what,
            and give that task an attempt_timeout.

      # `for` outlasts the window, so one large batch does not fire it.
      - alert: GlasspoolBacklogGrowing
        expr: deriv(glasspool_queue_depth[10m]) * 600 > 50
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: The queue of pool {{ $labels.pool }} on {{ $labels.instance }} keeps growing.
          description: >-
            Jobs arrive faster than they finish. If every worker is busy, add some with
            `glasspool resize`. If not, look for a pause or a limit in `glasspool top`.

      - alert: GlasspoolOldestJobTooOld
        expr: glasspool_queue_oldest_age_seconds > 600
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: A job has waited over 10 minutes in pool {{ $labels.pool }} on {{ $labels.instance }}.
          description: >-
            Run `glasspool top` there. Resume the pool if it is paused, raise the limit
            that holds the job, or add workers.

      # Unfinished jobs beyond one for each worker are what max_queue bounds.
      - alert: GlasspoolQueueNearlyFull
        expr: |
          (glasspool_queue_depth + glasspool_jobs_scheduled + glasspool_jobs_in_flight - glasspool_workers_max)
            / (glasspool_queue_capacity > 0) > 0.9
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The queue of pool {{ $labels.pool }} on {{ $labels.instance }} is over 90% full.
          description: >-
            Producers will block or get QueueFull. Add workers with `glasspool resize`,
            slow the producers, or raise max_queue.

      - alert: GlasspoolDeadLettersRising
        expr: |
          increase(glasspool_dead_letters_total[15m]) >= 3
            and
          rate(glasspool_dead_letters_total[15m]) > 0.01 * rate(glasspool_jobs_succeeded_total[15m])
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Jobs of {{ $labels.task }} in pool {{ $labels.pool }} on {{ $labels.instance }} are failing for good.
          description: >-
            Read their errors with `glasspool dead`, fix the cause, then run `glasspool replay`.

      - alert: GlasspoolRetryStorm
        expr: |
          rate(glasspool_retries_total[5m]) > 0.1
            and
          rate(glasspool_retries_total[5m]) > 0.3 * rate(glasspool_job_run_seconds_count[5m])
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Over 30% of the attempts of {{ $labels.task }} in pool {{ $labels.pool }} on {{ $labels.instance }} end in a retry.
          description: >-
            Something it calls is failing or throttling. Read the errors with `glasspool events`,
            and ease off with `glasspool rate` or `glasspool pause` until it recovers.

      - alert: GlasspoolWorkersOverdue
        expr: glasspool_workers_overdue > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Pool {{ $labels.pool }} on {{ $labels.instance }} has threads stuck in jobs that timed out.
          description: >-
            Find the jobs with `glasspool jobs`, and put a timeout on the call that they block in.
            Only a restart frees a thread that never returns.

      - alert: GlasspoolProcessUnresponsive
        expr: glasspool_exporter_processes_unresponsive > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The exporter on {{ $labels.instance }} cannot read a process.
          description: >-
            The process is frozen or runs another version of glasspool, so its figures are stale.
            The exporter's /healthz gives its pid. Resume or restart it.

      - alert: GlasspoolStuck
        expr: glasspool_stuck == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: Pool {{ $labels.pool }} on {{ $labels.instance }} has no usable worker.
          description: >-
            Its threads hang in jobs that timed out. See where with `glasspool jobs --stacks`,
            put a timeout on that call, and restart the process.

      - alert: GlasspoolBreakerOpen
        expr: glasspool_breakers_open > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: A breaker holds jobs of {{ $labels.task }} in pool {{ $labels.pool }} on {{ $labels.instance }}.
          description: >-
            What they call is down, and `glasspool top` shows its last error. The jobs wait
            until it is back, and start to die after the breaker's give_up_after.

      # A limit that is low with no job waiting for it does no harm.
      - alert: GlasspoolConcurrencyCollapsed
        expr: |
          glasspool_concurrency_limit < 0.25 * avg_over_time(glasspool_concurrency_limit[1h] offset 10m)
            and ignoring (task)
          glasspool_queue_depth > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The automatic limit of {{ $labels.task }} in pool {{ $labels.pool }} on {{ $labels.instance }} has collapsed.
          description: >-
            What it calls takes far fewer calls at once than it did, and jobs wait. Look at that
            service, since more workers will not help.

      - alert: GlasspoolStoreDisconnected
        expr: glasspool_store_connected == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: Pool {{ $labels.pool }} on {{ $labels.instance }} cannot use its store.
          description: >-
            Pushes raise until it can. Read the error with `glasspool events`,
            and check the disk or the server.

      # Every process reports the whole backlog, so these two fire once for each store.
      - alert: GlasspoolStoredBacklogGrowing
        expr: max by (pool, store) (deriv(glasspool_store_ready[10m])) * 600 > 50
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: The stored backlog of pool {{ $labels.pool }} keeps growing.
          description: >-
            Jobs arrive faster than they finish. Start more processes with `glasspool consume`,
            or look for a pause or a limit in `glasspool top`.

      - alert: GlasspoolStoredJobTooOld
        expr: max by (pool, store) (glasspool_store_oldest_age_seconds) > 600
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: A stored job of pool {{ $labels.pool }} has been due for over 10 minutes.
          description: >-
            Check that some process takes its jobs and declares its task: `glasspool stats --store`
            counts the undeclared ones.

      - alert: GlasspoolScheduleOverdue
        expr: >-
          time() - max by (pool, store, task) (glasspool_schedule_next_run_timestamp_seconds) > 60
          unless on (pool, task) glasspool_task_paused == 1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: Periodic task {{ $labels.task }} of pool {{ $labels.pool }} is overdue.
          description: >-
            Either its last job is unfinished, or no process that declares it is running:
            `glasspool top --store` shows both.

      - alert: GlasspoolTaskPaused
        expr: max by (pool, task) (glasspool_task_paused) == 1
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: Task {{ $labels.task }} of pool {{ $labels.pool }} has been paused for an hour.
          description: >-
            A stored pause outlasts restarts. Lift it with `glasspool resume --task`.

      - alert: GlasspoolStreamStalled
        expr: glasspool_stream_stalled_seconds > 240
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: Pool {{ $labels.pool }} on {{ $labels.instance }} takes nothing from stream {{ $labels.stream }}.
          description: >-
            It reaches Redis and entries wait. Run `glasspool top` there to see whether its
            workers hang or its jobs fail.

      - alert: GlasspoolStreamDisconnected
        expr: glasspool_stream_connected == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: Pool {{ $labels.pool }} on {{ $labels.instance }} is not reading stream {{ $labels.stream }}.
          description: >-
            Its consumer has lost Redis. Read the error with `glasspool events`,
            and check Redis and the network.

      - alert: GlasspoolStreamLagGrowing
        expr: max without (instance, pod) (deriv(glasspool_stream_lag[10m])) * 600 > 50
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Group {{ $labels.group }} keeps falling behind on stream {{ $labels.stream }}.
          description: >-
            Entries arrive faster than they are handled. Start more consumers, or add workers
            with `glasspool resize`.
