package saga

import "time"

// Instance is one run of a saga, for the duration of a handler. Its changes are stored if the handler returns nil.
type Instance[S any] struct {
	ID    string
	State S

	isCompleted bool
	timeouts    map[string]timeoutChange // by name
}

type timeoutChange struct {
	isCancelled bool
	delay       time.Duration
	msg         any
}

// SetTimeout has msg passed to the saga's [Saga.OnTimeout] handler after delay. It replaces a pending timeout of the same
// name. msg needs no route.
func (i *Instance[S]) SetTimeout(name string, delay time.Duration, msg any) {
	i.changeTimeout(name, timeoutChange{delay: delay, msg: msg})
}

// CancelTimeout keeps a timeout from its handler, even if it is already due.
func (i *Instance[S]) CancelTimeout(name string) {
	i.changeTimeout(name, timeoutChange{isCancelled: true})
}

func (i *Instance[S]) changeTimeout(name string, change timeoutChange) {
	if i.timeouts == nil {
		i.timeouts = map[string]timeoutChange{}
	}
	i.timeouts[name] = change
}

// Complete ends the instance, and cancels its timeouts. Later messages go to [Saga.OnCompleted].
func (i *Instance[S]) Complete() { i.isCompleted = true }
