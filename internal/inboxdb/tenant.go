package inboxdb

import (
	"bytes"
	"context"
	"slices"

	"github.com/millbus/millbus/internal/rows"
)

// ScopeByTenant gives each entry that has a tenant a row key within that tenant. It keeps the unscoped key if that has a
// row from before MultiTenant was set, which is the same tenant's or does not say whose it is.
func (in *Writer) ScopeByTenant(ctx context.Context, entries []*Entry) error {
	entries = slices.DeleteFunc(slices.Clone(entries), func(e *Entry) bool { return e.Tenant() == "" })
	if len(entries) == 0 {
		return nil
	}
	unscopedKeys := make([][]byte, len(entries))
	for i, e := range entries {
		unscopedKeys[i] = []byte(e.DedupeKey())
	}
	found, err := in.selectStored(ctx, unscopedKeys, false)
	if err != nil {
		return err
	}
	const tenantOffset = len(fingerprint{})
	for _, e := range entries {
		stored, exists := found[e.DedupeKey()]
		isOwn := exists && (len(stored.fingerprint) < tenantOffset || bytes.Equal(stored.fingerprint[tenantOffset:], e.getFingerprint()[tenantOffset:]))
		if !isOwn {
			e.rowKey = rows.ScopeID(e.DedupeKey(), e.Tenant())
		}
	}
	return nil
}
