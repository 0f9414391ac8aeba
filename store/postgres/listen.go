package postgres

import (
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/millbus/millbus/internal/sqldb"
)

const notificationChannel = "millbus"

// listen connects by itself, so that it takes no connection from a small pool.
func listen(ctx context.Context, pool sqldb.Pool, onReady func(), onPayload func(string)) error {
	config, err := copyConfig(ctx, pool)
	if err != nil {
		return err
	}
	config.OnNotification = func(_ *pgconn.PgConn, notification *pgconn.Notification) { onPayload(notification.Payload) }
	conn, err := pgconn.ConnectConfig(ctx, config)
	if err != nil {
		return err
	}
	defer conn.Close(ctx) // closes the socket even if ctx has ended
	results, err := conn.Exec(ctx, "SELECT pg_backend_pid()").ReadAll()
	if err != nil {
		return err
	}
	// A pooler invents the process id that it reports, and would send the notifications to its other clients.
	if string(results[0].Rows[0][0]) != fmt.Sprint(conn.PID()) {
		return errors.ErrUnsupported
	}
	if err := conn.Exec(ctx, "LISTEN "+notificationChannel).Close(); err != nil {
		return err
	}
	onReady()
	for err == nil {
		err = conn.WaitForNotification(ctx)
	}
	return err
}

func copyConfig(ctx context.Context, pool sqldb.Pool) (config *pgconn.Config, err error) {
	pooled, err := pool.Acquire(ctx)
	if err != nil {
		return nil, err
	}
	defer pooled.Release()
	err = pooled.Raw(func(driverConn any) error {
		provider, ok := driverConn.(pgxConnProvider)
		if !ok {
			return errors.ErrUnsupported
		}
		config = &provider.Conn().Config().Config
		return nil
	})
	return config, err
}
