// Package dburl opens any supported database from a URL, for programs that pick theirs at run time.
// Importing it links all three drivers.
//
//	db, err := dburl.Open("postgres://shop@localhost/shop") // or mysql://…, or sqlite:shop.db
//	b, err := bus.New(dburl.Store(db), broker, config)
package dburl

import (
	"cmp"
	"database/sql"
	"errors"
	"fmt"
	"net"
	"net/url"
	"regexp"
	"strings"

	driver "github.com/go-sql-driver/mysql"
	"github.com/jmoiron/sqlx"

	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/text"
	"github.com/millbus/millbus/store"
	"github.com/millbus/millbus/store/mysql"
	"github.com/millbus/millbus/store/postgres"
	"github.com/millbus/millbus/store/sqlite"
)

// errBadURL repeats no part of the URL, as a misplaced password can be anywhere in it.
var errBadURL = errors.New("the database URL is not like postgres://user:password@host/name, " +
	"mysql://user:password@host/name, sqlite:path, \"host=… dbname=…\" or user:password@tcp(host)/name; " +
	"special characters in a URL's password must be percent-encoded")

var (
	keywordDSN = regexp.MustCompile(`^\s*\w+\s*=`)
	mysqlDSN   = regexp.MustCompile(`(?s)^(.*@(tcp[46]?|unix)?|tcp[46]?|unix)(\(.*\))?/[^/]*$`)
)

// detectDriver returns the name of the database/sql driver for an address, or "".
func detectDriver(address string) string {
	scheme, rest, _ := strings.Cut(address, ":")
	hasAuthority := rest == "" || strings.HasPrefix(rest, "//")
	switch {
	case hasAuthority && (scheme == "postgres" || scheme == "postgresql"), keywordDSN.MatchString(address):
		return "pgx"
	case hasAuthority && (scheme == "mysql" || scheme == "mariadb"), !hasAuthority && mysqlDSN.MatchString(address):
		return "mysql"
	case scheme == "sqlite", scheme == "file":
		return "sqlite"
	}
	return ""
}

// IsSupported reports whether an address has one of the forms that [Open] takes.
func IsSupported(address string) bool { return detectDriver(address) != "" }

// Open returns a pool for a postgres://, mysql:// or sqlite: URL, or for a driver's own DSN: PostgreSQL's
// "host=… dbname=…", MySQL's user:password@tcp(host)/name, or SQLite's file:path. Parameters go to the driver.
func Open(address string) (*sqlx.DB, error) {
	switch detectDriver(address) {
	case "pgx":
		return postgres.Open(address)
	case "mysql":
		return openMySQL(address)
	case "sqlite":
		return openSQLite(address)
	}
	return nil, errBadURL
}

func openMySQL(address string) (*sqlx.DB, error) {
	scheme, afterScheme, isURL := strings.Cut(address, "://")
	if !isURL || scheme != "mysql" && scheme != "mariadb" {
		return mysql.Open(address)
	}
	if strings.Contains(afterScheme, "@tcp(") || strings.Contains(afterScheme, "@unix(") { // as golang-migrate writes it
		return mysql.Open(afterScheme)
	}
	parsed, err := url.Parse(address)
	if err != nil || text.HasUnescapedUserinfo(parsed) || strings.Contains(parsed.Host, "(") {
		return nil, errBadURL
	}
	query := "?" + strings.ReplaceAll(parsed.RawQuery, "/", "%2F")
	if _, err := driver.ParseDSN("/" + query); err != nil {
		return nil, fmt.Errorf("the database URL's parameters: %w", err)
	}
	// FormatDSN would drop a parameter that is set to the driver's default.
	config := driver.NewConfig()
	config.User, config.DBName = parsed.User.Username(), strings.TrimPrefix(parsed.Path, "/")
	config.Passwd, _ = parsed.User.Password()
	config.Net, config.Addr = "tcp", net.JoinHostPort(parsed.Hostname(), cmp.Or(parsed.Port(), "3306"))
	return mysql.Open(config.FormatDSN() + query)
}

func openSQLite(address string) (*sqlx.DB, error) {
	_, afterScheme, _ := strings.Cut(address, ":")
	path, query, _ := strings.Cut(strings.TrimPrefix(afterScheme, "//"), "?")
	parameters, err := url.ParseQuery(query)
	if err != nil {
		return nil, fmt.Errorf("the database URL's parameters: %w", err)
	}
	return sqlite.OpenWithParameters(path, parameters)
}

// Store returns the store for a pool that [Open] made.
func Store(db *sqlx.DB, options ...store.Option) *store.Store[*sqlx.Tx] {
	switch db.DriverName() {
	case "sqlite":
		return sqlite.New(db, options...)
	case "mysql":
		return mysql.New(db, options...)
	}
	return postgres.New(db, options...)
}

// Migrations returns the schema for the kind of database that a URL begins with. It opens nothing.
func Migrations(databaseURL string, options ...store.Option) ([]store.Migration, error) {
	name := detectDriver(databaseURL)
	if name == "" {
		return nil, errors.New("the database is none of postgres, mysql and sqlite")
	}
	s := Store(sqlx.NewDb(new(sql.DB), name), options...)
	if err := sqldb.Unwrap(s).Validate(); err != nil {
		return nil, err
	}
	return s.Migrations(), nil
}

// IsTransient reports whether any of the three databases calls err transient.
func IsTransient(err error) bool {
	return postgres.IsTransient(err) || mysql.IsTransient(err) || sqlite.IsTransient(err)
}
