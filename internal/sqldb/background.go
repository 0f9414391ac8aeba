package sqldb

import "context"

// Background is a kind of periodic work. Statements of one kind run one at a time, so that an idle service
// keeps at most one connection for each kind.
type Background int

// The kinds are separate so that a slow count does not delay a poll.
const (
	Polling Background = iota + 1
	Maintenance
)

type backgroundKey struct{}

// WithBackground returns a context whose statements belong to kind.
func WithBackground(ctx context.Context, kind Background) context.Context {
	return context.WithValue(ctx, backgroundKey{}, kind)
}

// GetBackground returns the kind that ctx belongs to, or 0.
func GetBackground(ctx context.Context) Background {
	kind, _ := ctx.Value(backgroundKey{}).(Background)
	return kind
}
