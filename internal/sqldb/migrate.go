package sqldb

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"regexp"
	"strings"
)

// Migration is one step of Millbus's schema.
type Migration struct {
	Version   int
	File, SQL string
}

// ErrSchemaBehind means that the database lacks a migration that this program needs.
var ErrSchemaBehind = errors.New("the Millbus schema is missing or out of date")

// A row's oldest_program is the lowest version that a program may know and still run on the schema.
const createSchemaTable = "CREATE TABLE IF NOT EXISTS {schema} (version integer PRIMARY KEY, oldest_program integer NOT NULL);\n"

// Migrations returns the schema's steps in order, for this store's database and table names.
func (db *DB) Migrations() []Migration { return db.expandMigrations(db.newServerState(Server{})) }

// Migrations have no down step, since that would delete messages. A tool's "down" therefore changes only its own
// record, and each step must be able to run again: it may only create tables and indexes.
var (
	createStatement = regexp.MustCompile(`(?m)^(CREATE (?:TABLE|INDEX)) (?:IF NOT EXISTS )?`)
	recordStatement = regexp.MustCompile(`(?m)^INSERT INTO (\{schema\}.*);$`)
)

func (db *DB) expandMigrations(server *serverState) []Migration {
	files, _ := fs.Glob(db.dialect.Migrations, "migrations/*.sql") // embedded, so reading cannot fail
	migrations := make([]Migration, len(files))
	for i, file := range files {
		source, _ := fs.ReadFile(db.dialect.Migrations, file)
		if i == 0 {
			source = append([]byte(createSchemaTable+"\n"), source...)
		}
		name := strings.NewReplacer("_", "_millbus_", ".sql", ".up.sql").Replace(path.Base(file))
		script := createStatement.ReplaceAllString(string(source), "$1 IF NOT EXISTS ")
		script = recordStatement.ReplaceAllString(script, "{insert_ignore} $1 {on_conflict_do_nothing};")
		migrations[i] = Migration{i + 1, name, "-- +goose Up\n" + server.tables.Replace(db.macros.Replace(script))}
	}
	return migrations
}

// Prepare makes the database ready for a bus: it checks the server's settings, and migrates or, under
// [Settings.CheckOnly], checks the schema.
func (db *DB) Prepare(ctx context.Context) error {
	if err := db.Validate(); err != nil {
		return err
	}
	if db.settings.CheckOnly {
		return db.CheckSchema(ctx)
	}
	return db.Migrate(ctx)
}

// CheckSchema returns an error unless this program can run on the schema as it is.
func (db *DB) CheckSchema(ctx context.Context) error {
	missing, err := db.MissingMigrations(ctx)
	if err == nil && len(missing) > 0 {
		return fmt.Errorf("%w: apply the migrations from %s on", ErrSchemaBehind, missing[0].File)
	}
	return err
}

// MissingMigrations returns the steps that the database lacks.
func (db *DB) MissingMigrations(ctx context.Context) ([]Migration, error) {
	if err := db.inspect(ctx); err != nil {
		return nil, err
	}
	return db.missingMigrations(ctx, db.pool)
}

// Migrate applies the missing migrations. Any number of processes may call it at once.
func (db *DB) Migrate(ctx context.Context) error {
	if err := db.CheckSchema(ctx); !errors.Is(err, ErrSchemaBehind) {
		return err
	}
	err := db.readCommitted(ctx, func(ctx context.Context, q Querier) (err error) {
		defer func() { err = errors.Join(err, execScript(ctx, q, db.dialect.UnlockSchema)) }()
		if err := execScript(ctx, q, db.dialect.LockSchema+db.SQL(createSchemaTable)); err != nil {
			return err
		}
		missing, err := db.missingMigrations(ctx, q)
		for _, migration := range missing {
			if err := execScript(ctx, q, migration.SQL); err != nil {
				return fmt.Errorf("%s: %w", migration.File, err)
			}
		}
		return err
	})
	if err != nil {
		return fmt.Errorf("migrate the Millbus schema: %w", err)
	}
	return nil
}

func (db *DB) missingMigrations(ctx context.Context, q Querier) ([]Migration, error) {
	var version, oldestProgram int
	err := q.Query(ctx, Into(&version, &oldestProgram),
		db.SQL("SELECT COALESCE(MAX(version), 0), COALESCE(MAX(oldest_program), 0) FROM {schema}"))
	if err != nil && db.dialect.Classify(err) != MissingTable {
		return nil, fmt.Errorf("read the Millbus schema's version: %w", err)
	}
	known := db.expandMigrations(db.server.Load())
	if oldestProgram > len(known) {
		return nil, fmt.Errorf("the Millbus schema is at version %d and needs a program that knows version %d, "+
			"but this one knows %d: upgrade it", version, oldestProgram, len(known))
	}
	return known[min(version, len(known)):], nil
}

// execScript runs statements that each end a line with a semicolon. Not every driver takes several at once.
func execScript(ctx context.Context, q Querier, script string) error {
	for statement := range strings.SplitSeq(script, ";\n") {
		if strings.TrimSpace(statement) == "" {
			continue
		}
		if _, err := q.Exec(ctx, statement); err != nil {
			return err
		}
	}
	return nil
}
