# Prometheus alert rules for Millbus. Each has a section in runbook.md.
groups:
  - name: millbus
    rules:
      - alert: MillbusOutboxStuck
        expr: max by (millbus_service) (millbus_outbox_oldest_age_seconds) > 30
        labels: {severity: critical}
        annotations:
          summary: A message of {{ $labels.millbus_service }} has waited in the outbox for over 30 s
      - alert: MillbusMessagesHeld
        expr: max by (millbus_service) (millbus_outbox_held) > 0
        for: 30s
        labels: {severity: warning}
        annotations:
          summary: The relay of {{ $labels.millbus_service }} has held messages
      - alert: MillbusDeadLetters
        expr: max by (millbus_service, messaging_destination_name) (millbus_dead_letters_depth) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.messaging_destination_name }} has dead letters"
      - alert: MillbusServerAway
        expr: min by (millbus_service, millbus_server) (millbus_connection_up) == 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.millbus_service }} cannot reach its {{ $labels.millbus_server }}"
      - alert: MillbusListenerDown
        expr: min by (millbus_service, messaging_destination_name) (millbus_listener_up) == 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.messaging_destination_name }} is not being consumed"
      - alert: MillbusManyRetries
        expr: >
          sum by (millbus_service, messaging_destination_name) (rate(millbus_messages_retried_total[2m]))
          > 0.25 * sum by (millbus_service, messaging_destination_name) (rate(millbus_handler_duration_seconds_count[2m]))
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Over a quarter of the attempts on {{ $labels.messaging_destination_name }} fail
      - alert: MillbusListenerPaused
        expr: max by (millbus_service, messaging_destination_name, millbus_reason) (millbus_listener_paused) == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.messaging_destination_name }} has been paused for an hour: {{ $labels.millbus_reason }}"
      - alert: MillbusBreakerOpen
        expr: max by (millbus_service, messaging_destination_name) (millbus_listener_breaker_open) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The circuit breaker of {{ $labels.messaging_destination_name }} has been open for two minutes
      - alert: MillbusScheduleOverdue
        expr: max by (millbus_service, millbus_schedule) (millbus_schedule_overdue_seconds) > 60
        labels: {severity: warning}
        annotations:
          summary: The schedule {{ $labels.millbus_schedule }} has been due for over a minute
