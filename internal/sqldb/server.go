package sqldb

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"sync"
)

// Server is what [Dialect.Inspect] finds out about a database.
type Server struct {
	// MaxStatementBytes is the most data that one statement can carry.
	MaxStatementBytes int
	// Schema is where a connection from the pool finds Millbus's tables, or would create them.
	Schema string
	// NeedsExplicitIsolation is set if a statement outside a transaction would run above READ COMMITTED.
	NeedsExplicitIsolation bool
}

// serverState is replaced as a whole when the server is inspected.
type serverState struct {
	Server
	inspected bool
	tables    *strings.Replacer
	expanded  sync.Map // short queries, by their source
}

// newServerState qualifies the tables with their schema, so that a statement in a user's transaction reaches them
// whatever that session's search path or current database is.
func (db *DB) newServerState(server Server) *serverState {
	qualifier := ""
	if schema := cmp.Or(db.settings.Schema, server.Schema); schema != "" {
		qualifier = db.quoteIdentifier(schema) + "."
	}
	replacements := []string{"{prefix}", db.settings.Prefix}
	for _, table := range tableNames {
		replacements = append(replacements, "{"+table+"}", qualifier+db.quoteIdentifier(db.settings.Prefix+table))
	}
	return &serverState{Server: server, tables: strings.NewReplacer(replacements...)}
}

func (db *DB) inspect(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, internalQueryTimeout)
	defer cancel()
	server, err := db.dialect.CheckServer(ctx, db.pool, db.quoteIdentifier(db.settings.Prefix+"schema"))
	if err != nil {
		return fmt.Errorf("database: %w", err)
	}
	state := db.newServerState(server)
	state.inspected = true
	db.server.Store(state)
	return nil
}

// InspectOnce locates the tables through a connection from the pool, unless [DB.Prepare] or an earlier call has.
func (db *DB) InspectOnce(ctx context.Context) error {
	if db.server.Load().inspected || db.dialect.SingleWriter { // a file has no other schema
		return nil
	}
	return db.inspect(ctx)
}
