package sqldb

import (
	"time"

	"github.com/jmoiron/sqlx"
)

// SizePool lets a pool keep up to 32 connections. By default database/sql opens any number and keeps two,
// so that concurrent handlers spend their time connecting. Unused connections close soon, because all services
// share the server's limit.
func SizePool(db *sqlx.DB) *sqlx.DB {
	const size = 32
	db.SetMaxOpenConns(size)
	db.SetMaxIdleConns(size)
	db.SetConnMaxIdleTime(5 * time.Second)
	return db
}
