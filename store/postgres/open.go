package postgres

import (
	"cmp"
	"errors"
	"fmt"
	"net/url"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/jmoiron/sqlx"

	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/text"
)

// errBadDSN repeats no part of the DSN, as a misplaced password can be anywhere in it.
var errBadDSN = errors.New("the database URL is not like postgres://user:password@host/name; " +
	"special characters in a password must be percent-encoded")

// Open returns a pool on pgx for a URL or a keyword DSN. Unlike one from sql.Open, it has up to 32 connections,
// keeps each until it has been unused for 5 s, and stops connecting after 10 s. It does no I/O.
func Open(dsn string) (*sqlx.DB, error) {
	parsed, parseErr := url.Parse(dsn)
	isURL := parseErr == nil && parsed.Host != ""
	if isURL && text.HasUnescapedUserinfo(parsed) {
		return nil, errBadDSN
	}
	config, err := pgx.ParseConfig(dsn)
	switch {
	case err == nil && !hasPasswordInAddress(config, dsn):
	case err == nil, !isURL, strings.Count(dsn, "@") > 1:
		return nil, errBadDSN
	default:
		return nil, fmt.Errorf("the database URL's parameters: %w", cmp.Or(errors.Unwrap(err), errBadDSN))
	}
	config.ConnectTimeout = cmp.Or(config.ConnectTimeout, 10*time.Second)
	return sqldb.SizePool(sqlx.NewDb(stdlib.OpenDB(*config), "pgx")), nil
}

// hasPasswordInAddress reports whether an unescaped character ended a URL's password early, so that the rest became
// a host or the database's name, which connection errors repeat.
func hasPasswordInAddress(config *pgx.ConnConfig, dsn string) bool {
	_, afterScheme, isURL := strings.Cut(dsn, "://")
	_, afterLogin, _ := strings.Cut(afterScheme, "@")
	address, _, _ := strings.Cut(afterLogin, "?")
	return isURL && strings.HasPrefix(dsn, "postgres") && strings.Contains(address, "@") || strings.Contains(strings.TrimPrefix(config.Host, "@"), "@")
}
