package testharness

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/millbus/millbus/internal/sqldb"
	"github.com/millbus/millbus/internal/testing/servers"
	"github.com/millbus/millbus/internal/testing/testenv"
)

// NewProcessConfig creates the tables that child processes write to, and returns the description of one that does nothing yet.
func (w *Fixture) NewProcessConfig() ProcessConfig {
	w.DB.MustExec("CREATE TABLE sent (k VARCHAR(100) NOT NULL)")
	counter := "BIGSERIAL PRIMARY KEY"
	if w.DB.Store.IsMySQL() {
		counter = "BIGINT AUTO_INCREMENT PRIMARY KEY"
	} else if w.DB.Store == testenv.SQLite {
		counter = "INTEGER PRIMARY KEY"
	}
	w.DB.MustExec("CREATE TABLE entities (id INTEGER PRIMARY KEY, version INTEGER NOT NULL DEFAULT 0)")
	ids := make([]any, entities)
	for i := range ids {
		ids[i] = i
	}
	w.DB.MustExec(w.DB.Rebind("INSERT INTO entities (id) VALUES "+sqldb.Repeat("(?)", entities)), ids...)
	w.DB.MustExec("CREATE TABLE effects (seq " + counter + ", k VARCHAR(100) NOT NULL, id VARCHAR(36) NOT NULL, attempt INTEGER NOT NULL)")
	w.DB.MustExec("CREATE TABLE echoes (k VARCHAR(100) NOT NULL, id VARCHAR(36) NOT NULL)")
	return ProcessConfig{
		Service: "test", Store: w.DB.Store, DatabaseURL: w.DB.URL, Transport: w.Broker.Kind, BrokerURL: w.Broker.URL,
		Ordered: w.Ordered, Exchange: w.Exchange, Queue: w.Queue, Echoes: w.Broker.Name("echoes"), BarrierFile: filepath.Join(w.t.TempDir(), "barrier"),
		OutageFile: filepath.Join(w.t.TempDir(), "outage"),
	}
}

// OpenBarrier lets slow handlers go on.
func (w *Fixture) OpenBarrier(n ProcessConfig) {
	require.NoError(w.t, os.WriteFile(n.BarrierFile, nil, 0o600))
}

// StartOutage makes the handlers of child processes fail until end is called.
func (w *Fixture) StartOutage(n ProcessConfig) (end func()) {
	require.NoError(w.t, os.WriteFile(n.OutageFile, nil, 0o600))
	return func() { require.NoError(w.t, os.Remove(n.OutageFile)) }
}

// Process is a child process that was started.
type Process struct {
	Output *testenv.Logs
	// Exited is closed when the process has ended, and Code is set by then.
	Exited chan struct{}
	Code   int

	process *os.Process
}

// Spawn starts a child process, which is killed after the test.
func (w *Fixture) Spawn(n ProcessConfig) *Process {
	p := w.spawn(n)
	w.t.Cleanup(p.Kill)
	return p
}

// Run is [Fixture.Spawn], and waits until the child process is ready.
func (w *Fixture) Run(n ProcessConfig) *Process {
	w.t.Helper()
	p := w.Spawn(n)
	p.Output.WaitForText(w.t, "node is ready")
	return p
}

func (w *Fixture) spawn(n ProcessConfig) *Process {
	cmd := exec.Command(testenv.Must(os.Executable()))
	cmd.Env = append(os.Environ(), nodeVariable+"="+string(testenv.Must(json.Marshal(n))), "GORACE=atexit_sleep_ms=0", "TZ="+n.Zone)
	return w.startCommand(cmd)
}

func (w *Fixture) startCommand(cmd *exec.Cmd) *Process {
	p := &Process{Output: &testenv.Logs{}, Exited: make(chan struct{})}
	cmd.Stdout = io.MultiWriter(p.Output, w.Logs)
	cmd.Stderr, cmd.SysProcAttr = cmd.Stdout, servers.ChildAttributes()
	if err := cmd.Start(); err != nil {
		panic(err)
	}
	p.process = cmd.Process
	go func() {
		_ = cmd.Wait()
		if p.Output.Count("DATA RACE")+p.Output.Count("\npanic: ")+p.Output.Count("fatal error: ") > 0 {
			w.t.Errorf("a node crashed or had a data race:\n%s", p.Output)
		}
		p.Code = cmd.ProcessState.ExitCode()
		close(p.Exited)
	}()
	return p
}

// Signal sends a signal, unless the process has ended.
func (p *Process) Signal(signal syscall.Signal) { _ = p.process.Signal(signal) }

// HasExited reports whether the process has ended.
func (p *Process) HasExited() bool {
	select {
	case <-p.Exited:
		return true
	default:
		return false
	}
}

// Kill is kill -9, and waits for the end.
func (p *Process) Kill() {
	p.Signal(syscall.SIGKILL)
	<-p.Exited
}

// Supervised is a child process that is started again whenever it ends.
type Supervised struct {
	mu      sync.Mutex
	current *Process
	stopped bool
	done    chan struct{}
}

// Supervise runs a child process in a restart loop until the test ends.
func (w *Fixture) Supervise(n ProcessConfig) *Supervised {
	return w.supervise(func() *Process { return w.spawn(n) })
}

// SuperviseProgram is [Fixture.Supervise] for any executable.
func (w *Fixture) SuperviseProgram(program string, args ...string) *Supervised {
	return w.supervise(func() *Process { return w.startCommand(exec.Command(program, args...)) })
}

func (w *Fixture) supervise(start func() *Process) *Supervised {
	s := &Supervised{current: start(), done: make(chan struct{})}
	go func() {
		defer close(s.done)
		for stopped := false; !stopped; {
			last := s.Current()
			<-last.Exited
			if last.Code == 1 {
				time.Sleep(300 * time.Millisecond) // it could not start, so a server is down
			}
			s.mu.Lock()
			stopped = s.stopped
			if !stopped {
				s.current = start()
			}
			s.mu.Unlock()
		}
	}()
	w.t.Cleanup(func() { s.Stop(syscall.SIGKILL) })
	return s
}

// Current returns the latest process.
func (s *Supervised) Current() *Process {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.current
}

// Stop ends the child process permanently.
func (s *Supervised) Stop(signal syscall.Signal) {
	s.mu.Lock()
	s.stopped = true
	s.mu.Unlock()
	s.Current().Signal(signal)
	<-s.done
}

// BytesRead returns how much the process has read from files and sockets. It works on Linux.
func (p *Process) BytesRead() (n int) {
	counters := testenv.Must(os.ReadFile(fmt.Sprintf("/proc/%d/io", p.process.Pid)))
	testenv.Must(fmt.Sscanf(string(counters), "rchar: %d", &n))
	return n
}

// CPUTime returns the processor time that the process has used. It works on Linux.
func (p *Process) CPUTime() time.Duration {
	const userField, tick = 13, 10 * time.Millisecond
	fields := strings.Fields(string(testenv.Must(os.ReadFile(fmt.Sprintf("/proc/%d/stat", p.process.Pid)))))
	return time.Duration(testenv.Must(strconv.Atoi(fields[userField]))+testenv.Must(strconv.Atoi(fields[userField+1]))) * tick
}
