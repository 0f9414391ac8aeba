// Package pgtest gives a bustest kit a PostgreSQL database, for a service that is written for pgx.
//
//	pool := pgtest.NewPool(t, os.Getenv("TEST_POSTGRES_URL"))
//	b, err := bus.New(postgres.NewPgx(pool), k, bus.Config{Service: "orders"})
package pgtest

import (
	"context"
	"crypto/rand"
	"errors"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/millbus/millbus/bus/bustest"
)

// NewPool returns a pool on a new, empty database of the server at serverURL. The database is dropped after the test. A
// service on database/sql can use stdlib.OpenDBFromPool.
func NewPool(t bustest.T, serverURL string) *pgxpool.Pool {
	t.Helper()
	check := func(err error) {
		if err != nil {
			t.Fatalf("pgtest: %v", err)
		}
	}
	if serverURL == "" {
		check(errors.New("serverURL is empty"))
	}
	config, err := pgxpool.ParseConfig(serverURL)
	check(err)
	server, name := config.ConnConfig.Copy(), "bustest_"+strings.ToLower(rand.Text())
	check(execOnServer(server, "CREATE DATABASE "+name))
	t.Cleanup(func() { check(execOnServer(server, "DROP DATABASE "+name+" WITH (FORCE)")) })

	config.ConnConfig.Database = name
	pool, err := pgxpool.NewWithConfig(context.Background(), config)
	check(err)
	t.Cleanup(pool.Close)
	return pool
}

func execOnServer(server *pgx.ConnConfig, statement string) error {
	ctx := context.Background()
	conn, err := pgx.ConnectConfig(ctx, server)
	if err != nil {
		return err
	}
	_, err = conn.Exec(ctx, statement)
	return errors.Join(err, conn.Close(ctx))
}
