package dashboard

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/millbus/millbus/admin"
)

const discoveryInterval = 2 * time.Second

// serviceList follows [Config.FindServices].
type serviceList struct {
	find func(context.Context) ([]*admin.Service, error)

	mu      sync.Mutex
	known   []*admin.Service
	foundAt time.Time
}

// get keeps the last list after an error, since each service's status reports its database's outage.
func (l *serviceList) get(ctx context.Context) []*admin.Service {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.find == nil || time.Since(l.foundAt) < discoveryInterval {
		return l.known
	}
	ctx, cancel := context.WithTimeout(ctx, statusTimeout)
	defer cancel()
	found, err := l.find(ctx)
	l.foundAt = time.Now()
	if err != nil {
		return l.known
	}
	found = slices.Clone(found)
	for i, s := range found {
		if index := slices.IndexFunc(l.known, func(known *admin.Service) bool { return isSameService(known, s) }); index >= 0 {
			found[i] = l.known[index] // which has its cached statistics
		}
	}
	l.known = found
	return found
}

func isSameService(a, b *admin.Service) bool {
	return a.Name == b.Name && slices.EqualFunc(a.Listeners, b.Listeners, func(a, b *admin.Listener) bool { return a.ListenerInfo == b.ListenerInfo })
}
