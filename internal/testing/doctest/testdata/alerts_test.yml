rule_files: [../../../../docs/alerts.yml]
evaluation_interval: 15s
tests:
  - name: all is well for a minute, and then nothing is
    interval: 15s
    input_series:
      - {series: 'millbus_outbox_oldest_age_seconds{millbus_service="s",instance="1"}', values: 0 2 0 29 0 15+15x30}
      - {series: 'millbus_outbox_oldest_age_seconds{millbus_service="s",instance="2"}', values: 0x4 15+15x30}
      - {series: 'millbus_outbox_held{millbus_service="s"}', values: 0 1 0 0 0 3x30}
      - {series: 'millbus_dead_letters_depth{millbus_service="s",messaging_destination_name="q"}', values: 0x4 1x30}
      - {series: 'millbus_connection_up{millbus_service="s",millbus_server="broker"}', values: 1 0 1 1 1 0x30}
      - {series: 'millbus_connection_up{millbus_service="s",millbus_server="database"}', values: 1x35}
      - {series: 'millbus_listener_up{millbus_service="s",messaging_destination_name="q"}', values: 1 0 1 1 1 0x30}
      - {series: 'millbus_messages_retried_total{millbus_service="s",messaging_destination_name="q"}', values: 0+1x4 50+50x30}
      - {series: 'millbus_handler_duration_seconds_count{millbus_service="s",messaging_destination_name="q"}', values: 0+100x35}
      - {series: 'millbus_listener_paused{millbus_service="s",messaging_destination_name="q",millbus_reason="migration"}', values: 0 1 0 0 0 1x300}
      - {series: 'millbus_listener_breaker_open{millbus_service="s",messaging_destination_name="q"}', values: 0 1 0 0 0 1x30}
      - {series: 'millbus_schedule_overdue_seconds{millbus_service="s",millbus_schedule="report"}', values: 0 1 0 0 0 15+15x30}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 45s, exp_samples: []}
    alert_rule_test:
      - alertname: MillbusOutboxStuck
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, millbus_service: s}
            exp_annotations: {summary: A message of s has waited in the outbox for over 30 s}
      - alertname: MillbusMessagesHeld
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, millbus_service: s}
            exp_annotations: {summary: The relay of s has held messages}
      - alertname: MillbusDeadLetters
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, millbus_service: s, messaging_destination_name: q}
            exp_annotations: {summary: q has dead letters}
      - alertname: MillbusServerAway
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, millbus_service: s, millbus_server: broker}
            exp_annotations: {summary: s cannot reach its broker}
      - alertname: MillbusListenerDown
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, millbus_service: s, messaging_destination_name: q}
            exp_annotations: {summary: q is not being consumed}
      - alertname: MillbusManyRetries
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, millbus_service: s, messaging_destination_name: q}
            exp_annotations: {summary: Over a quarter of the attempts on q fail}
      - alertname: MillbusListenerPaused
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: warning, millbus_service: s, messaging_destination_name: q, millbus_reason: migration}
            exp_annotations: {summary: "q has been paused for an hour: migration"}
      - alertname: MillbusBreakerOpen
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, millbus_service: s, messaging_destination_name: q}
            exp_annotations: {summary: "The circuit breaker of q has been open for two minutes"}
      - alertname: MillbusScheduleOverdue
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: warning, millbus_service: s, millbus_schedule: report}
            exp_annotations: {summary: The schedule report has been due for over a minute}
