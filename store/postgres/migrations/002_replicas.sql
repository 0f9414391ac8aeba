-- A row is one listener of one replica, or with an empty listener the replica itself. It runs until expires_at.
-- types is a JSON array of the wire names that it handles. breaker says why its circuit breaker is open, if it is.
-- topology and rates are JSON, with the replica's routes, listeners and contracts, and its messages a second.
CREATE TABLE {heartbeats} (
    replica    bigint NOT NULL,
    expires_at bigint NOT NULL,
    service    text COLLATE "C" NOT NULL,
    listener   text COLLATE "C" NOT NULL,
    types      bytea,
    breaker    bytea,
    topology   bytea,
    rates      bytea,
    PRIMARY KEY (service, listener, replica)
);

-- The relay that drains a backlog on whose keys several relays contend.
CREATE TABLE {relay_leases} (
    service    text COLLATE "C" NOT NULL PRIMARY KEY,
    holder     bigint NOT NULL,
    expires_at bigint NOT NULL
);

-- A paused listener. version is a random number that changes with the row.
CREATE TABLE {pauses} (
    version   bigint NOT NULL,
    paused_at bigint NOT NULL,
    ends_at   bigint,
    service   text COLLATE "C" NOT NULL,
    listener  text COLLATE "C" NOT NULL,
    reason    bytea NOT NULL,
    PRIMARY KEY (service, listener)
);

-- The rate limit of one key, or with key_hash 0 that of the listener.
CREATE TABLE {rate_limits} (
    key_hash     bigint NOT NULL,
    next_at      bigint NOT NULL,
    queued_until bigint NOT NULL,
    service      text COLLATE "C" NOT NULL,
    listener     text COLLATE "C" NOT NULL,
    PRIMARY KEY (service, listener, key_hash)
);

-- A lease on one of the handlers that a listener may run at once over all replicas.
CREATE TABLE {global_slots} (
    slot       bigint NOT NULL,
    holder     bigint NOT NULL,
    expires_at bigint NOT NULL,
    service    text COLLATE "C" NOT NULL,
    listener   text COLLATE "C" NOT NULL,
    PRIMARY KEY (service, listener, slot)
);

-- A row_key is an id or a name, within its tenant. message_id is that of the timer's scheduled rows.
CREATE TABLE {timers} (
    due_at     bigint NOT NULL,
    service    text COLLATE "C" NOT NULL,
    row_key    bytea NOT NULL,
    message_id bytea NOT NULL,
    PRIMARY KEY (row_key, service)
);
CREATE INDEX "{prefix}timers_due" ON {timers} (due_at);

-- next_at is 0 until a replica computes it. Replicas that declare this expression and location renew declared_until.
CREATE TABLE {schedules} (
    last_at        bigint NOT NULL DEFAULT 0,
    next_at        bigint NOT NULL DEFAULT 0,
    paused_at      bigint NOT NULL DEFAULT 0,
    requested_at   bigint NOT NULL DEFAULT 0,
    declared_until bigint NOT NULL,
    service        text COLLATE "C" NOT NULL,
    name           text COLLATE "C" NOT NULL,
    expression     text COLLATE "C" NOT NULL,
    location       text COLLATE "C" NOT NULL,
    PRIMARY KEY (service, name)
);

-- expires_at is 0 while an instance runs. parked_key is the inbox's line for its parked messages, or 0.
-- progress is JSON with its pending timeouts and the types that have started it.
CREATE TABLE {sagas} (
    created_at bigint NOT NULL,
    updated_at bigint NOT NULL,
    expires_at bigint NOT NULL,
    parked_key bigint NOT NULL DEFAULT 0,
    lock_token bigint NOT NULL DEFAULT 0,
    status     integer NOT NULL DEFAULT 0,
    version    integer NOT NULL DEFAULT 0,
    service    text COLLATE "C" NOT NULL,
    saga       text COLLATE "C" NOT NULL,
    row_key    bytea NOT NULL,
    saga_id    bytea NOT NULL,
    tenant     bytea NOT NULL,
    progress   bytea,
    state      bytea,
    PRIMARY KEY (row_key, service)
) WITH (fillfactor = 80);
CREATE INDEX "{prefix}sagas_status" ON {sagas} (service, saga, status, expires_at, created_at);

-- The reply to a request, for a caller that sends it again.
CREATE TABLE {replies} (
    expires_at bigint NOT NULL,
    service    text COLLATE "C" NOT NULL,
    listener   text COLLATE "C" NOT NULL,
    row_key    bytea NOT NULL,
    message_id bytea NOT NULL,
    headers    bytea NOT NULL,
    body       bytea NOT NULL,
    PRIMARY KEY (row_key, listener, service)
);
CREATE INDEX "{prefix}replies_expiry" ON {replies} (expires_at);

-- event is JSON. message_id, headers and body are empty unless bodies are recorded.
CREATE TABLE {history} (
    expires_at     bigint NOT NULL,
    service        text COLLATE "C" NOT NULL,
    correlation_id bytea NOT NULL,
    event          bytea NOT NULL,
    message_id     bytea NOT NULL,
    headers        bytea NOT NULL,
    body           bytea NOT NULL
);
CREATE INDEX "{prefix}history_id" ON {history} (correlation_id);
CREATE INDEX "{prefix}history_expiry" ON {history} (expires_at);

-- The rest is the transport dbqueue. listened_at is when a process last had a listener on the queue.
CREATE TABLE {queues} (
    listened_at bigint NOT NULL DEFAULT 0,
    name        text COLLATE "C" NOT NULL PRIMARY KEY
);

-- A queue that is removed, with its messages, unless its process renews expires_at.
CREATE TABLE {temporary_queues} (
    expires_at bigint NOT NULL,
    name       text COLLATE "C" NOT NULL PRIMARY KEY
);

CREATE TABLE {exchanges} (
    name text COLLATE "C" NOT NULL PRIMARY KEY,
    kind text COLLATE "C" NOT NULL
);

CREATE TABLE {bindings} (
    exchange    text COLLATE "C" NOT NULL,
    queue       text COLLATE "C" NOT NULL,
    kind        text COLLATE "C" NOT NULL,
    binding_key text COLLATE "C" NOT NULL,
    PRIMARY KEY (exchange, queue, kind, binding_key)
);

-- due_at is the end of a message's lease, or 0. leased_key is its key_hash while an ordered listener has it.
-- Pages keep room for leased versions. Statistics of a table that has never grown would make plans scan it.
CREATE TABLE {messages} (
    seq        bigint GENERATED ALWAYS AS IDENTITY,
    due_at     bigint NOT NULL DEFAULT 0,
    claim      bigint,
    key_hash   bigint,
    leased_key bigint,
    deliveries integer NOT NULL DEFAULT 0,
    size       integer NOT NULL,
    queue      text COLLATE "C" NOT NULL,
    message_id bytea NOT NULL,
    headers    bytea NOT NULL,
    body       bytea NOT NULL,
    PRIMARY KEY (queue, seq)
) WITH (fillfactor = 50, vacuum_truncate = false, autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000,
    autovacuum_analyze_threshold = 10000);
CREATE INDEX "{prefix}messages_leased" ON {messages} (queue, seq) WHERE leased_key IS NOT NULL;

INSERT INTO {schema} (version, oldest_program) VALUES (2, 1);
