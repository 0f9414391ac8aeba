// Package servers runs throwaway database and broker servers on loopback, for tests and the benchmark.
// Their programs are in the directory that scripts/tools.sh names in MILLBUS_SERVER_BIN.
package servers

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"sync"
	"syscall"
	"time"

	"github.com/cenkalti/backoff/v5"
)

// BinVariable names the directory of server programs.
const BinVariable = "MILLBUS_SERVER_BIN"

// nobody owns the servers under root, as PostgreSQL refuses to run as root.
const nobody = 65534

// Server is a server and its data. It keeps its port and its data when it is restarted.
type Server struct {
	URL  string
	Port int

	dir        string
	env        []string
	command    []string
	stopSignal syscall.Signal
	ready      func(context.Context) error
	helper     *Server

	process *os.Process
	exited  chan struct{}
}

// launch makes a server's directory, lets configure fill it, and starts the server.
func launch(configure func(*Server) error) (*Server, error) {
	dir, err := os.MkdirTemp("", "millbus-server-")
	if err != nil {
		return nil, err
	}
	s := &Server{dir: dir, Port: FreePort(), stopSignal: syscall.SIGTERM}
	if os.Geteuid() == 0 {
		err = os.Chown(dir, nobody, nobody)
	}
	if err == nil {
		err = configure(s)
	}
	if err == nil {
		err = s.Start()
	}
	if err != nil {
		s.Remove()
		return nil, err
	}
	return s, nil
}

// claims holds the UDP twin of each port that was handed out, which keeps other test programs off it.
var claims sync.Map

// FreePort returns a port that stays free while its server starts or restarts. It is below the range that the
// kernel hands to clients.
func FreePort() int {
	for {
		port := 10000 + rand.IntN(20000)
		claim, err := net.ListenPacket("udp", address(port))
		if err != nil {
			continue
		}
		claims.Store(port, claim)
		if l, err := net.Listen("tcp", address(port)); err == nil {
			_ = l.Close()
			return port
		}
	}
}

func address(port int) string { return "127.0.0.1:" + strconv.Itoa(port) }

func program(name string) string { return filepath.Join(os.Getenv(BinVariable), name) }

func (s *Server) path(name string) string { return filepath.Join(s.dir, name) }

func (s *Server) write(name, content string) error {
	return os.WriteFile(s.path(name), []byte(content), 0o644)
}

func (s *Server) cmd(command ...string) *exec.Cmd {
	cmd := exec.Command(program(command[0]), command[1:]...)
	cmd.Dir = s.dir
	cmd.Env = append([]string{"PATH=" + os.Getenv("PATH"), "HOME=" + s.dir, "LANG=C.UTF-8"}, s.env...)
	cmd.SysProcAttr = ChildAttributes()
	if os.Geteuid() == 0 {
		cmd.SysProcAttr.Credential = &syscall.Credential{Uid: nobody, Gid: nobody}
	}
	return cmd
}

// Run runs one of the server's tools, such as rabbitmqctl, and returns its output.
func (s *Server) Run(command ...string) (string, error) {
	output, err := s.cmd(command...).CombinedOutput()
	if err != nil {
		return "", fmt.Errorf("%s: %w\n%s", command[0], err, output)
	}
	return string(output), nil
}

// Start starts a server that is not running, and waits until it answers.
func (s *Server) Start() error {
	log, err := os.OpenFile(s.path("output.log"), os.O_CREATE|os.O_APPEND|os.O_WRONLY, 0o644)
	if err != nil {
		return err
	}
	defer log.Close()
	exits := 0
	_, err = backoff.Retry(context.Background(), func() (any, error) {
		// A start can fail while the children of a killed server are still leaving.
		if !s.running() {
			if exits++; exits > 20 {
				return nil, backoff.Permanent(errors.New("it keeps exiting"))
			}
			if err := s.spawn(log); err != nil {
				return nil, backoff.Permanent(err)
			}
		}
		ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
		defer cancel()
		return nil, s.ready(ctx)
	}, backoff.WithBackOff(backoff.NewConstantBackOff(100*time.Millisecond)), backoff.WithMaxElapsedTime(5*time.Minute)) // a killed broker rereads its backlog
	if err != nil {
		output, _ := os.ReadFile(log.Name())
		return fmt.Errorf("%s did not start: %w\n%s", s.command[0], err, output[max(len(output)-3000, 0):])
	}
	return nil
}

func (s *Server) spawn(log *os.File) error {
	cmd := s.cmd(s.command...)
	cmd.Stdout, cmd.Stderr = log, log
	if err := cmd.Start(); err != nil {
		return err
	}
	exited := make(chan struct{})
	s.process, s.exited = cmd.Process, exited
	go func() {
		_ = cmd.Wait()
		close(exited)
	}()
	return nil
}

func (s *Server) running() bool {
	select {
	case <-s.exited:
		return false
	default:
		return s.process != nil
	}
}

// Stop shuts the server down in good order.
func (s *Server) Stop() { s.end(s.stopSignal) }

// Kill ends the server as kill -9 does.
func (s *Server) Kill() { s.end(syscall.SIGKILL) }

func (s *Server) end(signal syscall.Signal) {
	if s.running() {
		_ = s.process.Signal(signal)
		defer time.AfterFunc(30*time.Second, func() { _ = s.process.Kill() }).Stop()
		<-s.exited
	}
}

// Wipe deletes the data of a broker that is not running.
func (s *Server) Wipe() error { return os.RemoveAll(s.path("data")) }

// Remove ends the server and deletes its data.
func (s *Server) Remove() {
	if s.stopSignal == syscall.SIGTERM {
		s.Kill()
	}
	s.Stop() // PostgreSQL must free its shared memory
	if s.helper != nil {
		s.helper.Remove()
	}
	_ = os.RemoveAll(s.dir)
}

func listening(port int) func(context.Context) error {
	return func(ctx context.Context) error {
		conn, err := new(net.Dialer).DialContext(ctx, "tcp", address(port))
		if err != nil {
			return err
		}
		return conn.Close()
	}
}
