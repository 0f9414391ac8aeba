package servers

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/url"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	amqp "github.com/rabbitmq/amqp091-go"
)

// RabbitMQ starts a broker. Settings are lines of rabbitmq.conf.
func RabbitMQ(settings ...string) (*Server, error) {
	return launch(func(s *Server) (err error) {
		s.helper, err = startPortMapper()
		if err != nil {
			return err
		}
		return configureRabbitMQ(s, "rabbit@localhost", s.helper, settings)
	})
}

// startPortMapper starts epmd, because the one that Erlang would start outlives the broker.
func startPortMapper() (*Server, error) {
	return launch(func(epmd *Server) error {
		epmd.command = []string{"epmd", "-address", "127.0.0.1", "-port", strconv.Itoa(epmd.Port)}
		epmd.ready = listening(epmd.Port)
		return nil
	})
}

func configureRabbitMQ(s *Server, nodeName string, portMapper *Server, settings []string) error {
	s.URL, s.command = "amqp://guest:guest@"+address(s.Port)+"/", []string{"rabbitmq-server"}
	// The nodes of a cluster share a port mapper, and so a cookie.
	erlangFlags := "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1} -setcookie " + filepath.Base(portMapper.dir)
	s.env = []string{
		"ERL_EPMD_PORT=" + strconv.Itoa(portMapper.Port),
		"RABBITMQ_NODENAME=" + nodeName,
		"RABBITMQ_DIST_PORT=" + strconv.Itoa(FreePort()),
		"RABBITMQ_CONF_ENV_FILE=" + s.path("none"),
		"RABBITMQ_CONFIG_FILE=" + s.path("rabbitmq.conf"),
		"RABBITMQ_ADVANCED_CONFIG_FILE=" + s.path("advanced.config"),
		"RABBITMQ_ENABLED_PLUGINS_FILE=" + s.path("plugins"),
		"RABBITMQ_MNESIA_BASE=" + s.path("data"),
		"RABBITMQ_LOG_BASE=" + s.dir,
		"RABBITMQ_LOGS=-",
		// Schedulers that spin while idle would take a small machine's cores from everything else.
		"RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS=+sbwt none +sbwtdcpu none +sbwtdio none " + erlangFlags,
		"RABBITMQ_CTL_ERL_ARGS=" + erlangFlags,
		"RUNNING_UNDER_SYSTEMD=true", // makes the script exec the broker, so that signals reach it
	}
	s.ready = func(context.Context) error {
		conn, err := amqp.Dial(s.URL)
		if err != nil {
			return err
		}
		return conn.Close()
	}
	return errors.Join(s.write("plugins", "[].\n"), s.write("rabbitmq.conf",
		"listeners.tcp.default = "+address(s.Port)+"\nlog.console.level = warning\n"+strings.Join(settings, "\n")+"\n"))
}

// Cluster is a RabbitMQ cluster. Each node can be stopped, killed and started again while the other two run.
type Cluster struct {
	Nodes []*Server

	portMapper *Server
}

// RabbitMQCluster starts a cluster of three nodes. Settings are lines of each node's rabbitmq.conf.
func RabbitMQCluster(settings ...string) (*Cluster, error) {
	portMapper, err := startPortMapper()
	if err != nil {
		return nil, err
	}
	cluster := &Cluster{portMapper: portMapper}
	discovery := []string{"cluster_formation.peer_discovery_backend = classic_config"}
	for number := 1; number <= 3; number++ {
		// Each node lists only itself and the running nodes, so it never waits for a later one.
		nodeName := fmt.Sprintf("rabbit%d@localhost", number)
		discovery = append(discovery, fmt.Sprintf("cluster_formation.classic_config.nodes.%d = %s", number, nodeName))
		node, err := launch(func(s *Server) error {
			return configureRabbitMQ(s, nodeName, portMapper, slices.Concat(discovery, settings))
		})
		if err != nil {
			cluster.Remove()
			return nil, err
		}
		cluster.Nodes = append(cluster.Nodes, node)
	}
	return cluster, nil
}

// URLs returns the URL of each node.
func (c *Cluster) URLs() []string {
	urls := make([]string, len(c.Nodes))
	for i, node := range c.Nodes {
		urls[i] = node.URL
	}
	return urls
}

// Remove ends every node and deletes its data.
func (c *Cluster) Remove() {
	for _, node := range c.Nodes {
		node.Remove()
	}
	c.portMapper.Remove()
}

// SetPolicy sets a RabbitMQ policy, such as {"delivery-limit": 20}, on the queues of the default virtual host whose
// names match the regular expression pattern. RabbitMQ applies one policy to a queue.
func (s *Server) SetPolicy(name, pattern string, definition map[string]any) error {
	encoded, err := json.Marshal(definition)
	if err != nil {
		return err
	}
	_, err = s.Run("rabbitmqctl", "set_policy", "--apply-to", "queues", name, pattern, string(encoded))
	return err
}

// Permissions are a RabbitMQ account's regular expressions over resource names. An empty one matches nothing.
type Permissions struct{ Configure, Write, Read string }

// CreateAccount adds a RabbitMQ user with permissions in the default virtual host, and returns this node's URL with
// the user's credentials. The account exists on every node of a cluster.
func (s *Server) CreateAccount(username, password string, permissions Permissions) (accountURL string, err error) {
	_, err = s.Run("rabbitmqctl", "eval", fmt.Sprintf(`ok = rabbit_auth_backend_internal:add_user(<<%[1]q>>, <<%[2]q>>, <<"test">>),
		ok = rabbit_auth_backend_internal:set_permissions(<<%[1]q>>, <<"/">>, <<%[3]q>>, <<%[4]q>>, <<%[5]q>>, <<"test">>).`,
		username, password, permissions.Configure, permissions.Write, permissions.Read))
	account := url.URL{Scheme: "amqp", User: url.UserPassword(username, password), Host: address(s.Port), Path: "/"}
	return account.String(), err
}
