package servers

import (
	"cmp"
	"context"
	"fmt"
	"net/url"
	"os"
	"strconv"
	"strings"

	"github.com/millbus/millbus/store/dburl"
)

// The variables that name servers which tests share.
const (
	PostgresVariable = "MILLBUS_POSTGRES_URL"
	MySQLVariable    = "MILLBUS_MYSQL_URL"
	RabbitMQVariable = "MILLBUS_RABBITMQ_URL"
)

// Postgres starts PostgreSQL with fsync on. Settings are like "timezone=UTC".
func Postgres(settings ...string) (*Server, error) {
	return launch(func(s *Server) error {
		s.configurePostgres()
		for _, setting := range settings {
			s.command = append(s.command, "-c", setting)
		}
		_, err := s.Run("initdb", "-D", s.path("data"), "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-sync")
		return err
	})
}

// MySQL starts MySQL or MariaDB. Settings are like "--default-time-zone=+07:00".
func MySQL(settings ...string) (*Server, error) {
	return launch(func(s *Server) (err error) {
		s.URL, s.ready = "mysql://root@"+address(s.Port)+"/mysql", answers("mysql://root@"+address(s.Port)+"/mysql")
		data := "--datadir=" + s.path("data")
		s.command = append([]string{
			"mysqld", data, "--bind-address=127.0.0.1", "--port=" + strconv.Itoa(s.Port), "--socket=" + s.path("socket"),
			"--tmpdir=" + s.dir, "--max-connections=500", "--loose-mysqlx=OFF", "--performance-schema=OFF",
		}, settings...)
		if _, absent := os.Stat(program("mariadb-install-db")); absent == nil {
			_, err = s.Run("mariadb-install-db", data, "--tmpdir="+s.dir, "--auth-root-authentication-method=normal", "--skip-test-db")
		} else {
			_, err = s.Run("mysqld", data, "--tmpdir="+s.dir, "--initialize-insecure")
		}
		return err
	})
}

// PgBouncer starts a pooler in transaction mode in front of the server at a postgres:// URL.
func PgBouncer(target string) (*Server, error) {
	return launch(func(s *Server) error {
		behind, err := url.Parse(target)
		if err != nil {
			return err
		}
		front := *behind
		front.Host, front.RawQuery = address(s.Port), "sslmode=disable&default_query_exec_mode=simple_protocol"
		s.URL, s.command, s.ready = front.String(), []string{"pgbouncer", s.path("pgbouncer.ini")}, answers(front.String())
		login := fmt.Sprintf("host=%s port=%s user=%s", behind.Hostname(), cmp.Or(behind.Port(), "5432"), behind.User.Username())
		if password, ok := behind.User.Password(); ok {
			login += " password=" + password
		}
		return s.write("pgbouncer.ini", fmt.Sprintf("[databases]\n* = %s\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = %d\n"+
			"unix_socket_dir =\nauth_type = any\npool_mode = transaction\nmax_client_conn = 1000\nserver_idle_timeout = 5\n", login, s.Port))
	})
}

// NATS starts a server with JetStream.
func NATS(settings ...string) (*Server, error) {
	return launch(func(s *Server) error {
		s.URL, s.ready = "nats://"+address(s.Port), listening(s.Port)
		s.command = append([]string{"nats-server", "-js", "-sd", s.path("data"), "-a", "127.0.0.1", "-p", strconv.Itoa(s.Port)}, settings...)
		return nil
	})
}

// Nginx starts a reverse proxy. settings are the directives of its one server block.
func Nginx(settings ...string) (*Server, error) {
	return launch(func(s *Server) error {
		s.URL, s.ready = "http://"+address(s.Port), listening(s.Port)
		s.command = []string{"nginx", "-p", s.dir, "-e", "stderr", "-c", s.path("nginx.conf")}
		return s.write("nginx.conf", fmt.Sprintf("daemon off; master_process off; pid nginx.pid; events {} http { access_log off; absolute_redirect off; "+
			"client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t; uwsgi_temp_path t; scgi_temp_path t; server { listen %s; %s } }",
			address(s.Port), strings.Join(settings, "\n")))
	})
}

func answers(databaseURL string) func(context.Context) error {
	return func(ctx context.Context) error {
		db, err := dburl.Open(databaseURL)
		if err != nil {
			return err
		}
		defer db.Close()
		return db.PingContext(ctx)
	}
}
