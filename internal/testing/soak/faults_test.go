package soak

import (
	"slices"
	"syscall"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/admin"
	"github.com/millbus/millbus/internal/testing/servers"
	"github.com/millbus/millbus/internal/testing/testenv"
	"github.com/millbus/millbus/internal/testing/testharness"
	"github.com/millbus/millbus/store/dburl"
)

type fault struct {
	name   string
	inject func()
}

func pick[T any](s *system, from []T) T { return from[s.random.IntN(len(from))] }

// sleepRandomly is part of the schedule, and waits for nothing.
func (s *system) sleepRandomly(upTo time.Duration) {
	time.Sleep(time.Duration(s.random.Int64N(int64(upTo))))
}

func (s *system) faults() []fault {
	anyNode := func() *testharness.Process { return pick(s, slices.Concat(s.senders, s.receivers)).Current() }
	faults := []fault{
		{"kill a sender", func() { pick(s, s.senders).Current().Kill() }},
		{"kill a receiver", func() { pick(s, s.receivers).Current().Kill() }},
		{"terminate a process", func() { anyNode().Signal(syscall.SIGTERM) }},
		{"freeze a process", func() {
			p := anyNode()
			p.Signal(syscall.SIGSTOP)
			s.sleepRandomly(2 * lease)
			p.Signal(syscall.SIGCONT)
		}},
		{"pause and resume", s.pauseAndResume},
		{"trip the breakers", s.tripBreakers},
	}
	if len(s.proxies) > 0 {
		faults = append(faults,
			fault{"cut connections", func() { pick(s, s.proxies).Cut() }},
			fault{"blackhole traffic, then cut", func() { s.blackholeAndCut(pick(s, s.proxies)) }})
	}
	if s.broker != nil {
		faults = append(faults, fault{"restart the broker", func() { s.restart(s.broker) }})
	}
	if s.database != nil {
		faults = append(faults, fault{"restart the database", func() { s.restart(s.database) }})
	}
	if s.cluster != nil {
		faults = append(faults, fault{"restart a cluster node", s.restartClusterNode})
	}
	if s.plan.hasFailovers {
		faults = append(faults, s.listFailoverFaults()...)
	}
	return faults
}

func (s *system) pauseAndResume() {
	l := admin.NewListener(admin.Servers{DB: dburl.Store(s.DB.DB).DB, Log: s.Logs.Logger()}, "receiver", admin.ListenerInfo{Queue: s.Queue})
	pausedCount := s.Logs.Count("listener paused")
	testenv.WaitUntilEqual(s.t, nil, func() error { return l.Pause(s.t.Context(), "soak", 0) })
	testenv.WaitUntilEqual(s.t, true, func() bool { return s.Logs.Count("listener paused") > pausedCount })
	s.sleepRandomly(time.Second)
	if s.random.IntN(2) == 0 {
		pick(s, s.receivers).Current().Kill()
	}
	testenv.WaitUntilEqual(s.t, nil, func() error {
		_, err := l.Resume(s.t.Context())
		return err
	})
}

func (s *system) tripBreakers() {
	openedCount := s.Logs.Count("circuit breaker opened")
	defer s.StartOutage(s.node)()
	testenv.WaitUntilEqual(s.t, true, func() bool { return s.Logs.Count("circuit breaker opened") > openedCount })
	s.sleepRandomly(time.Second)
}

func (s *system) blackholeAndCut(proxy *testenv.Proxy) {
	proxy.BlackHole()
	s.sleepRandomly(time.Second)
	proxy.Up()
	proxy.Cut()
}

func (s *system) restart(server *servers.Server) {
	s.stopServer(server)
	require.NoError(s.t, server.Start())
}

// stopServer is a kill -9 two times in three.
func (s *system) stopServer(server *servers.Server) {
	pick(s, []func(){server.Kill, server.Kill, server.Stop})()
}
