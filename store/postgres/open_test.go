package postgres_test

import (
	"context"
	"database/sql"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/jmoiron/sqlx"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/store/postgres"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// openOnTable returns a new database that has the table t, and a pool from Open on it.
func openOnTable(t *testing.T, kind testenv.Store, columns string) (*testenv.Database, *sqlx.DB) {
	database := testenv.NewDatabase(t, kind)
	database.MustExec("CREATE TABLE t (" + columns + ")")
	db := testenv.Must(postgres.Open(database.URL))
	t.Cleanup(func() { _ = db.Close() })
	return database, db
}

func TestEveryKindOfFirstStatementIsInsideTheTransaction(t *testing.T) {
	testenv.Each(t, []testenv.Store{testenv.Postgres, testenv.PgBouncer}, func(t *testing.T, kind testenv.Store) {
		database, db := openOnTable(t, kind, "n integer CHECK (n > 0)")
		db.SetMaxOpenConns(1)
		const insert = "INSERT INTO t VALUES ($1) RETURNING n"
		ended, cancel := context.WithCancel(t.Context())
		cancel()

		firsts := map[string]func(*sql.Tx){
			"exec": func(tx *sql.Tx) {
				assert.EqualValues(t, 1, testenv.Must(testenv.Must(tx.Exec(insert, 1)).RowsAffected()))
			},
			"no arguments": func(tx *sql.Tx) { testenv.Must(tx.Exec("SELECT 1; INSERT INTO t VALUES (1)")) },
			"option":       func(tx *sql.Tx) { testenv.Must(tx.Exec(insert, pgx.QueryExecModeSimpleProtocol, 1)) },
			"query":        func(tx *sql.Tx) { require.NoError(t, tx.QueryRow(insert, 1).Scan(new(int))) },
			"after one that was never sent": func(tx *sql.Tx) {
				_, err := tx.ExecContext(ended, insert, 1)
				require.Error(t, err)
				testenv.Must(tx.Exec(insert, 1))
			},
		}
		if kind != testenv.PgBouncer { // which has no prepared statements
			prepared := testenv.Must(db.Prepare(insert))
			defer prepared.Close()
			firsts["prepared earlier"] = func(tx *sql.Tx) { testenv.Must(tx.Stmt(prepared).Exec(1)) }
			firsts["prepared query"] = func(tx *sql.Tx) { require.NoError(t, tx.Stmt(prepared).QueryRow(1).Scan(new(int))) }
		}
		for name, first := range firsts {
			for kept, end := range []func(*sql.Tx) error{(*sql.Tx).Rollback, (*sql.Tx).Commit} {
				database.MustExec("DELETE FROM t")
				tx := testenv.Must(db.Begin())
				first(tx)
				assert.Zero(t, database.Rows("t")(), name)
				require.NoError(t, end(tx), name)
				assert.Equal(t, kept, database.Rows("t")(), name)
			}
		}

		for _, failing := range []string{"INSERT INTO t VALUES (-1 * $1)", "INSERT INTO missing VALUES ($1)"} {
			tx := testenv.Must(db.Begin())
			_, err := tx.Exec(failing, 1)
			require.ErrorContains(t, err, "SQLSTATE")
			require.ErrorIs(t, tx.Commit(), pgx.ErrTxCommitRollback)
		}

		require.NoError(t, testenv.Must(db.Begin()).Commit(), "an empty transaction")
		db.MustExec(insert, 7)
		assert.Equal(t, 1, database.Rows("t WHERE n = 7")(), "leaves no BEGIN owing")
	})
}

func TestPoolBehavesLikeOneFromSQLOpen(t *testing.T) {
	database, db := openOnTable(t, testenv.Postgres, "n integer")
	conn := testenv.Must(db.Conn(t.Context()))
	defer conn.Close()
	require.NoError(t, conn.Raw(func(driverConn any) error {
		assert.IsType(t, &stdlib.Conn{}, driverConn)
		return nil
	}))

	tx := testenv.Must(conn.BeginTx(t.Context(), nil))
	defer tx.Rollback()
	_, err := tx.Exec("INSERT INTO t VALUES ($1)", struct{}{})
	require.ErrorContains(t, err, "encode")
	_, err = tx.Exec("INSERT INTO t VALUES ($1)", 1)
	require.NoError(t, err)
	require.NoError(t, tx.Commit())
	assert.Equal(t, 1, database.Rows("t")())
}

func TestBadDSNRepeatsNoPassword(t *testing.T) {
	for _, dsn := range []string{"host=db password=open sesame", "host=db password='sesame", "postgres://u:open/sesame@db/shop", "sesame",
		"postgres://u:open@sesame@db/shop", "postgres://u:o@sesame/x@db/shop", "postgres://u:o@sesame?x@db/shop", "postgres://u:o@sesame:x@db/shop", "postgres://u:o@sesame#x@db/shop"} {
		_, err := postgres.Open(dsn)
		require.Error(t, err, dsn)
		assert.NotContains(t, err.Error(), "sesame")
	}
}
