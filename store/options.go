package store

import (
	"github.com/millbus/millbus/internal/sqldb"
)

// Option changes a store's defaults.
type Option func(*sqldb.Settings)

// TablePrefix names Millbus's tables: prefix + outbox, inbox and so on. The default is "millbus_".
func TablePrefix(prefix string) Option { return func(s *sqldb.Settings) { s.Prefix = prefix } }

// InSchema puts Millbus's tables in an existing schema (on MySQL, a database). The default is the
// schema in which a connection from the pool finds them.
func InSchema(name string) Option { return func(s *sqldb.Settings) { s.Schema = name } }

// CheckSchemaOnly stops the bus from migrating at start. Apply [DB.Migrations] with a tool of your own.
func CheckSchemaOnly() Option { return func(s *sqldb.Settings) { s.CheckOnly = true } }
