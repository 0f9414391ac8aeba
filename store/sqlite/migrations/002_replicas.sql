-- A row is one listener of one replica, or with an empty listener the replica itself. It runs until expires_at.
-- types is a JSON array of the wire names that it handles. breaker says why its circuit breaker is open, if it is.
-- topology and rates are JSON, with the replica's routes, listeners and contracts, and its messages a second.
CREATE TABLE {heartbeats} (
    replica    INTEGER NOT NULL,
    expires_at INTEGER NOT NULL,
    service    TEXT NOT NULL,
    listener   TEXT NOT NULL,
    types      BLOB,
    breaker    BLOB,
    topology   BLOB,
    rates      BLOB,
    PRIMARY KEY (service, listener, replica)
);

-- The relay that drains a backlog on whose keys several relays contend.
CREATE TABLE {relay_leases} (
    service    TEXT NOT NULL PRIMARY KEY,
    holder     INTEGER NOT NULL,
    expires_at INTEGER NOT NULL
);

-- A paused listener. version is a random number that changes with the row.
CREATE TABLE {pauses} (
    version   INTEGER NOT NULL,
    paused_at INTEGER NOT NULL,
    ends_at   INTEGER,
    service   TEXT NOT NULL,
    listener  TEXT NOT NULL,
    reason    BLOB NOT NULL,
    PRIMARY KEY (service, listener)
);

-- The rate limit of one key, or with key_hash 0 that of the listener.
CREATE TABLE {rate_limits} (
    key_hash     INTEGER NOT NULL,
    next_at      INTEGER NOT NULL,
    queued_until INTEGER NOT NULL,
    service      TEXT NOT NULL,
    listener     TEXT NOT NULL,
    PRIMARY KEY (service, listener, key_hash)
);

-- A lease on one of the handlers that a listener may run at once over all replicas.
CREATE TABLE {global_slots} (
    slot       INTEGER NOT NULL,
    holder     INTEGER NOT NULL,
    expires_at INTEGER NOT NULL,
    service    TEXT NOT NULL,
    listener   TEXT NOT NULL,
    PRIMARY KEY (service, listener, slot)
);

-- A row_key is an id or a name, within its tenant. message_id is that of the timer's scheduled rows.
CREATE TABLE {timers} (
    due_at     INTEGER NOT NULL,
    service    TEXT NOT NULL,
    row_key    BLOB NOT NULL,
    message_id BLOB NOT NULL,
    PRIMARY KEY (row_key, service)
);
CREATE INDEX "{prefix}timers_due" ON {timers} (due_at);

-- next_at is 0 until a replica computes it. Replicas that declare this expression and location renew declared_until.
CREATE TABLE {schedules} (
    last_at        INTEGER NOT NULL DEFAULT 0,
    next_at        INTEGER NOT NULL DEFAULT 0,
    paused_at      INTEGER NOT NULL DEFAULT 0,
    requested_at   INTEGER NOT NULL DEFAULT 0,
    declared_until INTEGER NOT NULL,
    service        TEXT NOT NULL,
    name           TEXT NOT NULL,
    expression     TEXT NOT NULL,
    location       TEXT NOT NULL,
    PRIMARY KEY (service, name)
);

-- expires_at is 0 while an instance runs. parked_key is the inbox's line for its parked messages, or 0.
-- progress is JSON with its pending timeouts and the types that have started it.
CREATE TABLE {sagas} (
    created_at INTEGER NOT NULL,
    updated_at INTEGER NOT NULL,
    expires_at INTEGER NOT NULL,
    parked_key INTEGER NOT NULL DEFAULT 0,
    lock_token INTEGER NOT NULL DEFAULT 0,
    status     INTEGER NOT NULL DEFAULT 0,
    version    INTEGER NOT NULL DEFAULT 0,
    service    TEXT NOT NULL,
    saga       TEXT NOT NULL,
    row_key    BLOB NOT NULL,
    saga_id    BLOB NOT NULL,
    tenant     BLOB NOT NULL,
    progress   BLOB,
    state      BLOB,
    PRIMARY KEY (row_key, service)
);
CREATE INDEX "{prefix}sagas_status" ON {sagas} (service, saga, status, expires_at, created_at);

-- The reply to a request, for a caller that sends it again.
CREATE TABLE {replies} (
    expires_at INTEGER NOT NULL,
    service    TEXT NOT NULL,
    listener   TEXT NOT NULL,
    row_key    BLOB NOT NULL,
    message_id BLOB NOT NULL,
    headers    BLOB NOT NULL,
    body       BLOB NOT NULL,
    PRIMARY KEY (row_key, listener, service)
);
CREATE INDEX "{prefix}replies_expiry" ON {replies} (expires_at);

-- event is JSON. message_id, headers and body are empty unless bodies are recorded.
CREATE TABLE {history} (
    expires_at     INTEGER NOT NULL,
    service        TEXT NOT NULL,
    correlation_id BLOB NOT NULL,
    event          BLOB NOT NULL,
    message_id     BLOB NOT NULL,
    headers        BLOB NOT NULL,
    body           BLOB NOT NULL
);
CREATE INDEX "{prefix}history_id" ON {history} (correlation_id);
CREATE INDEX "{prefix}history_expiry" ON {history} (expires_at);

-- The rest is the transport dbqueue. listened_at is when a process last had a listener on the queue.
CREATE TABLE {queues} (
    listened_at INTEGER NOT NULL DEFAULT 0,
    name        TEXT NOT NULL PRIMARY KEY
);

-- A queue that is removed, with its messages, unless its process renews expires_at.
CREATE TABLE {temporary_queues} (
    expires_at INTEGER NOT NULL,
    name       TEXT NOT NULL PRIMARY KEY
);

CREATE TABLE {exchanges} (
    name TEXT NOT NULL PRIMARY KEY,
    kind TEXT NOT NULL
);

CREATE TABLE {bindings} (
    exchange    TEXT NOT NULL,
    queue       TEXT NOT NULL,
    kind        TEXT NOT NULL,
    binding_key TEXT NOT NULL,
    PRIMARY KEY (exchange, queue, kind, binding_key)
);

-- due_at is the end of a message's lease, or 0. leased_key is its key_hash while an ordered listener has it.
CREATE TABLE {messages} (
    seq        INTEGER PRIMARY KEY AUTOINCREMENT,
    due_at     INTEGER NOT NULL DEFAULT 0,
    claim      INTEGER,
    key_hash   INTEGER,
    leased_key INTEGER,
    deliveries INTEGER NOT NULL DEFAULT 0,
    size       INTEGER NOT NULL,
    queue      TEXT NOT NULL,
    message_id BLOB NOT NULL,
    headers    BLOB NOT NULL,
    body       BLOB NOT NULL
);
CREATE INDEX "{prefix}messages_queue" ON {messages} (queue, seq);
CREATE INDEX "{prefix}messages_leased" ON {messages} (queue, leased_key) WHERE leased_key IS NOT NULL;

INSERT INTO {schema} (version, oldest_program) VALUES (2, 1);
