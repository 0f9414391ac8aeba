-- A row is one listener of one replica, or with an empty listener the replica itself. It runs until expires_at.
-- types is a JSON array of the wire names that it handles. breaker says why its circuit breaker is open, if it is.
-- topology and rates are JSON, with the replica's routes, listeners and contracts, and its messages a second.
CREATE TABLE IF NOT EXISTS {heartbeats} (
    replica    BIGINT NOT NULL,
    expires_at BIGINT NOT NULL,
    service    VARBINARY(255) NOT NULL,
    listener   VARBINARY(255) NOT NULL,
    types      MEDIUMBLOB,
    breaker    MEDIUMBLOB,
    topology   MEDIUMBLOB,
    rates      MEDIUMBLOB,
    PRIMARY KEY (service, listener, replica)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC;

-- The relay that drains a backlog on whose keys several relays contend.
CREATE TABLE IF NOT EXISTS {relay_leases} (
    service    VARBINARY(255) NOT NULL PRIMARY KEY,
    holder     BIGINT NOT NULL,
    expires_at BIGINT NOT NULL
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC;

-- A paused listener. version is a random number that changes with the row.
CREATE TABLE IF NOT EXISTS {pauses} (
    version   BIGINT NOT NULL,
    paused_at BIGINT NOT NULL,
    ends_at   BIGINT,
    service   VARBINARY(255) NOT NULL,
    listener  VARBINARY(255) NOT NULL,
    reason    MEDIUMBLOB NOT NULL,
    PRIMARY KEY (service, listener)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC;

-- The rate limit of one key, or with key_hash 0 that of the listener.
CREATE TABLE IF NOT EXISTS {rate_limits} (
    key_hash     BIGINT NOT NULL,
    next_at      BIGINT NOT NULL,
    queued_until BIGINT NOT NULL,
    service      VARBINARY(255) NOT NULL,
    listener     VARBINARY(255) NOT NULL,
    PRIMARY KEY (service, listener, key_hash)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC;

-- A lease on one of the handlers that a listener may run at once over all replicas.
CREATE TABLE IF NOT EXISTS {global_slots} (
    slot       BIGINT NOT NULL,
    holder     BIGINT NOT NULL,
    expires_at BIGINT NOT NULL,
    service    VARBINARY(255) NOT NULL,
    listener   VARBINARY(255) NOT NULL,
    PRIMARY KEY (service, listener, slot)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC;

-- A row_key is an id or a name, within its tenant. message_id is that of the timer's scheduled rows.
CREATE TABLE IF NOT EXISTS {timers} (
    due_at     BIGINT NOT NULL,
    service    VARBINARY(255) NOT NULL,
    row_key    VARBINARY(255) NOT NULL,
    message_id VARBINARY(255) NOT NULL,
    PRIMARY KEY (row_key, service),
    INDEX due (due_at)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC;

-- next_at is 0 until a replica computes it. Replicas that declare this expression and location renew declared_until.
CREATE TABLE IF NOT EXISTS {schedules} (
    last_at        BIGINT NOT NULL DEFAULT 0,
    next_at        BIGINT NOT NULL DEFAULT 0,
    paused_at      BIGINT NOT NULL DEFAULT 0,
    requested_at   BIGINT NOT NULL DEFAULT 0,
    declared_until BIGINT NOT NULL,
    service        VARBINARY(255) NOT NULL,
    name           VARBINARY(255) NOT NULL,
    expression     VARBINARY(255) NOT NULL,
    location       VARBINARY(255) NOT NULL,
    PRIMARY KEY (service, name)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC;

-- expires_at is 0 while an instance runs. parked_key is the inbox's line for its parked messages, or 0.
-- progress is JSON with its pending timeouts and the types that have started it.
CREATE TABLE IF NOT EXISTS {sagas} (
    created_at BIGINT NOT NULL,
    updated_at BIGINT NOT NULL,
    expires_at BIGINT NOT NULL,
    parked_key BIGINT NOT NULL DEFAULT 0,
    lock_token BIGINT NOT NULL DEFAULT 0,
    status     INT NOT NULL DEFAULT 0,
    version    INT NOT NULL DEFAULT 0,
    service    VARBINARY(255) NOT NULL,
    saga       VARBINARY(255) NOT NULL,
    row_key    VARBINARY(255) NOT NULL,
    saga_id    VARBINARY(255) NOT NULL,
    tenant     LONGBLOB NOT NULL,
    progress   LONGBLOB,
    state      LONGBLOB,
    PRIMARY KEY (row_key, service),
    INDEX status (service, saga, status, expires_at, created_at)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC;

-- The reply to a request, for a caller that sends it again.
CREATE TABLE IF NOT EXISTS {replies} (
    expires_at BIGINT NOT NULL,
    service    VARBINARY(255) NOT NULL,
    listener   VARBINARY(255) NOT NULL,
    row_key    VARBINARY(255) NOT NULL,
    message_id VARBINARY(255) NOT NULL,
    headers    LONGBLOB NOT NULL,
    body       LONGBLOB NOT NULL,
    PRIMARY KEY (row_key, listener, service),
    INDEX expiry (expires_at)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC;

-- event is JSON. message_id, headers and body are empty unless bodies are recorded.
CREATE TABLE IF NOT EXISTS {history} (
    seq            BIGINT NOT NULL AUTO_INCREMENT PRIMARY KEY,
    expires_at     BIGINT NOT NULL,
    service        VARBINARY(255) NOT NULL,
    correlation_id VARBINARY(255) NOT NULL,
    event          BLOB NOT NULL,
    message_id     MEDIUMBLOB NOT NULL,
    headers        MEDIUMBLOB NOT NULL,
    body           MEDIUMBLOB NOT NULL,
    INDEX id (correlation_id),
    INDEX expiry (expires_at)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC;

-- The rest is the transport dbqueue. listened_at is when a process last had a listener on the queue.
CREATE TABLE IF NOT EXISTS {queues} (
    listened_at BIGINT NOT NULL DEFAULT 0,
    name        VARBINARY(255) NOT NULL PRIMARY KEY
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC;

-- A queue that is removed, with its messages, unless its process renews expires_at.
CREATE TABLE IF NOT EXISTS {temporary_queues} (
    expires_at BIGINT NOT NULL,
    name       VARBINARY(255) NOT NULL PRIMARY KEY
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC;

CREATE TABLE IF NOT EXISTS {exchanges} (
    name VARBINARY(255) NOT NULL PRIMARY KEY,
    kind VARBINARY(255) NOT NULL
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC;

CREATE TABLE IF NOT EXISTS {bindings} (
    exchange    VARBINARY(255) NOT NULL,
    queue       VARBINARY(255) NOT NULL,
    kind        VARBINARY(255) NOT NULL,
    binding_key VARBINARY(255) NOT NULL,
    PRIMARY KEY (exchange, queue, kind, binding_key)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC;

-- due_at is the end of a message's lease, or 0. leased_key is its key_hash while an ordered listener has it.
CREATE TABLE IF NOT EXISTS {messages} (
    seq        BIGINT NOT NULL AUTO_INCREMENT PRIMARY KEY,
    due_at     BIGINT NOT NULL DEFAULT 0,
    claim      BIGINT,
    key_hash   BIGINT,
    leased_key BIGINT,
    deliveries INT NOT NULL DEFAULT 0,
    size       INT NOT NULL,
    queue      VARBINARY(255) NOT NULL,
    message_id MEDIUMBLOB NOT NULL,
    headers    LONGBLOB NOT NULL,
    body       LONGBLOB NOT NULL,
    INDEX queue (queue, seq),
    INDEX leased (queue, leased_key)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC;

INSERT INTO {schema} (version, oldest_program) VALUES (2, 1);
