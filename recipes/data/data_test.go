package data

import (
	"context"
	"database/sql"
	"errors"
	"net/url"
	"os"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jmoiron/sqlx"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/uptrace/bun"
	"github.com/uptrace/bun/dialect/pgdialect"
	"go.opentelemetry.io/otel/baggage"
	"go.uber.org/goleak"
	gormpostgres "gorm.io/driver/postgres"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/bus/bustest"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/retry"
	"github.com/millbus/millbus/store"
)

// GORM never stops its cache of prepared statements.
func TestMain(m *testing.M) {
	testenv.Main(m, goleak.IgnoreTopFunction("gorm.io/gorm/internal/lru.NewLRU[...].func1"))
}

func newDatabase(t *testing.T) *testenv.Database {
	t.Parallel()
	db := testenv.NewDatabase(t, testenv.Postgres)
	db.MustExec(string(testenv.Must(os.ReadFile("shopdb/schema.sql"))))
	return db
}

func start[Tx any](t *testing.T, s *store.Store[Tx], ship func(context.Context, Tx, OrderPlaced) error) (*bustest.Kit, *bus.Bus[Tx]) {
	k := bustest.New(t)
	b := testenv.Must(bus.New(s, k, bus.Config{Service: "shop", Logger: testenv.NewLogs(t).Logger()}))
	bus.RouteToQueue[OrderPlaced](b, "shipping")
	bus.Handle(b.Listen(bus.Listener{Queue: "shipping"}), func(ctx context.Context, tx Tx, e OrderPlaced) error {
		if err := ship(ctx, tx, e); err != nil || e.Item != "unshippable" {
			return err
		}
		return errors.New("failed after its write")
	}, retry.Any().DeadLetter())
	k.Start(b)
	return k, b
}

// check commits and rolls back, in a publisher and in a handler.
func check[Tx any](t *testing.T, db *testenv.Database, s *store.Store[Tx], ship func(context.Context, Tx, OrderPlaced) error, place func(*bus.Bus[Tx], string) error) {
	k, b := start(t, s, ship)
	require.ErrorContains(t, place(b, "refused"), "violates check constraint")
	require.NoError(t, place(b, "unshippable"))
	const many = 40 // enough for a worker to run transactions back to back
	for range many {
		require.NoError(t, place(b, "book"))
	}
	published := bustest.Published[OrderPlaced](k)
	assert.Len(t, published, many+1)
	assert.NotContains(t, published, OrderPlaced{"refused"})
	assert.Len(t, k.DeadLetters(), 1)
	assert.Equal(t, []int{many + 1, many, many}, []int{db.Rows("orders")(), db.Rows("shipments")(), db.Rows("shipments WHERE item = 'book'")()})
	var none Tx
	require.ErrorContains(t, b.Publish(t.Context(), none, OrderPlaced{}), "the transaction is nil")
}

func pgxPool(t *testing.T, db *testenv.Database) *pgxpool.Pool {
	pool := testenv.Must(pgxpool.New(context.Background(), db.URL))
	t.Cleanup(pool.Close)
	return pool
}

func TestSQL(t *testing.T) {
	db := newDatabase(t)
	check(t, db, SQLStore(db.DB.DB), SQLShip, func(b *bus.Bus[*sql.Tx], item string) error { return SQLPlace(t.Context(), db.DB.DB, b, item) })
}

func TestSQLX(t *testing.T) {
	db := newDatabase(t)
	check(t, db, SQLXStore(db.DB), SQLXShip, func(b *bus.Bus[*sqlx.Tx], item string) error { return SQLXPlace(t.Context(), b, item) })
}

func TestPgx(t *testing.T) {
	db := newDatabase(t)
	pool := pgxPool(t, db)
	check(t, db, PgxStore(pool), PgxShip, func(b *bus.Bus[pgx.Tx], item string) error { return PgxPlace(t.Context(), pool, b, item) })
}

func TestSQLC(t *testing.T) {
	db := newDatabase(t)
	check(t, db, SQLCStore(pgxPool(t, db)), SQLCShip, func(b *bus.Bus[Queries], item string) error { return SQLCPlace(t.Context(), b, item) })
}

func TestGORM(t *testing.T) {
	for name, prepare := range map[string]bool{"plain": false, "prepared": true} {
		t.Run(name, func(t *testing.T) {
			db := newDatabase(t)
			orm := testenv.Must(gorm.Open(gormpostgres.New(gormpostgres.Config{Conn: db.DB.DB}), &gorm.Config{PrepareStmt: prepare, Logger: logger.Discard}))
			check(t, db, GORMStore(orm, db.DB.DB), GORMShip, func(b *bus.Bus[*gorm.DB], item string) error {
				require.ErrorContains(t, b.Publish(t.Context(), orm, OrderPlaced{}), "never begun")
				return GORMPlace(t.Context(), orm, b, item)
			})
		})
	}
}

func TestBun(t *testing.T) {
	db := newDatabase(t)
	orm := bun.NewDB(db.DB.DB, pgdialect.New())
	check(t, db, BunStore(orm), BunShip, func(b *bus.Bus[bun.Tx], item string) error { return BunPlace(t.Context(), orm, b, item) })
}

func TestTransactionInTheContext(t *testing.T) {
	db := newDatabase(t)
	check(t, db, ContextStore(db.DB.DB), ContextShip, func(b *bus.Bus[*sql.Tx], item string) error { return ContextPlace(t.Context(), b, item) })
}

func TestRowLevelSecurity(t *testing.T) {
	db, role := newDatabase(t), testenv.UniqueName()
	db.MustExec("CREATE ROLE " + role + " LOGIN PASSWORD 'test'; GRANT ALL ON SCHEMA public TO " + role + "; GRANT ALL ON orders, shipments TO " + role + `;
		ALTER TABLE shipments ENABLE ROW LEVEL SECURITY;
		CREATE POLICY own ON shipments USING (item LIKE current_setting('shop.tenant') || '/%')`)
	t.Cleanup(func() { db.MustExec("DROP OWNED BY " + role + "; DROP ROLE " + role) })
	login := testenv.Must(url.Parse(db.URL))
	login.User = url.UserPassword(role, "test")
	pool := testenv.Must(sql.Open("pgx", login.String()))
	t.Cleanup(func() { _ = pool.Close() })

	k, b := start(t, ContextStore(pool), ContextShip)
	for _, order := range [][2]string{{"a", "a/book"}, {"b", "b/book"}, {"a", "b/pen"}} {
		ctx := baggage.ContextWithBaggage(t.Context(), testenv.Must(baggage.Parse("tenant="+order[0])))
		require.NoError(t, ContextPlace(ctx, b, order[1]))
	}
	letters := k.DeadLetters()
	require.Len(t, letters, 1)
	assert.Contains(t, letters[0].Error, "row-level security")
	assert.Equal(t, 2, db.Rows("shipments")())
}

func TestBatchesKeepEachMessagesTenant(t *testing.T) {
	db, k := newDatabase(t), bustest.New(t)
	b := testenv.Must(bus.New(ContextStore(db.DB.DB), k, bus.Config{Service: "shop", Logger: testenv.NewLogs(t).Logger()}))
	bus.RouteToQueue[OrderPlaced](b, "shipping")
	bus.HandleBatch(b.Listen(bus.Listener{Queue: "shipping", Concurrency: 1}), func(ctx context.Context, tx *sql.Tx, orders []OrderPlaced) error {
		_, err := tx.ExecContext(ctx, "INSERT INTO shipments SELECT current_setting('shop.tenant') FROM generate_series(1, $1)", len(orders))
		return err
	})
	k.Start(b)
	ctx := baggage.ContextWithBaggage(t.Context(), testenv.Must(baggage.Parse("tenant=a")))
	require.NoError(t, b.InTx(ctx, func(ctx context.Context, tx *sql.Tx) error {
		return b.Publish(ctx, tx, bus.Many(make([]OrderPlaced, 20)))
	}))
	k.Settle()
	assert.Equal(t, 20, db.Rows("shipments WHERE item = 'a'")())
}
