package sqldb

import (
	"errors"
	"fmt"
	"regexp"
)

// Settings locate Millbus's tables, and say whether a bus may migrate them.
type Settings struct {
	Schema    string
	Prefix    string
	CheckOnly bool
}

// The bound leaves room for an index's name within PostgreSQL's 63 bytes.
var (
	validPrefix = regexp.MustCompile(`^[A-Za-z0-9_]{1,40}$`)
	validSchema = regexp.MustCompile(`^[\pL\pN_-]{0,63}$`)
)

func (s Settings) validate() error {
	var errs []error
	if !validPrefix.MatchString(s.Prefix) {
		errs = append(errs, fmt.Errorf("table prefix %q must be 1 to 40 letters, digits or underscores", s.Prefix))
	}
	if !validSchema.MatchString(s.Schema) {
		errs = append(errs, fmt.Errorf("schema %q must be up to 63 letters, digits, underscores or hyphens", s.Schema))
	}
	return errors.Join(errs...)
}
