package store

import (
	"context"

	"github.com/millbus/millbus/internal/sqldb"
)

// DB is the part of a [Store] that does not depend on the transaction type.
type DB sqldb.DB

// Migration is one step of Millbus's schema.
type Migration struct {
	Version int
	// File is a name that both goose and golang-migrate read, such as "001_millbus_init.up.sql".
	File string
	// SQL also records the step, so any tool can apply it.
	SQL string
}

// Migrations returns the schema's steps in order, for this store's database and table names.
func (db *DB) Migrations() (migrations []Migration) {
	for _, migration := range (*sqldb.DB)(db).Migrations() {
		migrations = append(migrations, Migration(migration))
	}
	return migrations
}

// Migrate applies the missing migrations. Any number of processes may call it at once.
func (db *DB) Migrate(ctx context.Context) error { return (*sqldb.DB)(db).Migrate(ctx) }

// CheckSchema returns an error unless this program can run on the schema as it is.
func (db *DB) CheckSchema(ctx context.Context) error { return (*sqldb.DB)(db).CheckSchema(ctx) }

// Prepare does what a bus's Start does: it checks the server's settings, and migrates or, under
// [CheckSchemaOnly], checks the schema.
func (db *DB) Prepare(ctx context.Context) error { return (*sqldb.DB)(db).Prepare(ctx) }
