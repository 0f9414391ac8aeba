package servers

import (
	"strconv"
	"syscall"

	"github.com/millbus/millbus/store/dburl"
)

// PostgresReplica starts an asynchronous streaming replica of a server from [Postgres]. It replicates from
// sourceURL, which is the primary's URL or that of a proxy in front of it.
func PostgresReplica(sourceURL string) (*Server, error) {
	return launch(func(s *Server) error {
		s.configurePostgres()
		_, err := s.Run("pg_basebackup", "-d", sourceURL, "-D", s.path("data"), "--write-recovery-conf", "--checkpoint=fast", "--no-sync")
		return err
	})
}

// Promote makes a PostgreSQL replica a primary, and waits until it accepts writes.
func (s *Server) Promote() error { return s.execute("SELECT pg_promote()") }

// SetReadOnly makes a PostgreSQL server refuse writes in new transactions, and keeps its connections open.
func (s *Server) SetReadOnly() error {
	return s.execute("ALTER SYSTEM SET default_transaction_read_only = on", "SELECT pg_reload_conf()")
}

func (s *Server) execute(statements ...string) error {
	db, err := dburl.Open(s.URL)
	if err != nil {
		return err
	}
	defer db.Close()
	for _, statement := range statements {
		if _, err := db.Exec(statement); err != nil {
			return err
		}
	}
	return nil
}

func (s *Server) configurePostgres() {
	s.URL = "postgres://postgres@" + address(s.Port) + "/postgres?sslmode=disable"
	s.command = []string{"postgres", "-D", s.path("data"), "-h", "127.0.0.1", "-p", strconv.Itoa(s.Port), "-k", "", "-N", "500"}
	s.stopSignal, s.ready = syscall.SIGINT, answers(s.URL)
}
