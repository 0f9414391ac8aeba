// What the manual's fragments take for granted.
package main

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	"github.com/jmoiron/sqlx"

	"github.com/millbus/millbus/bus"
	"github.com/millbus/millbus/bus/bustest"
	"github.com/millbus/millbus/bus/bustest/pgtest"
	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/contracts/contracttest"
	"github.com/millbus/millbus/contracts/protobuf"
	"github.com/millbus/millbus/dashboard"
	"github.com/millbus/millbus/deadletter"
	"github.com/millbus/millbus/handler"
	"github.com/millbus/millbus/outbox"
	"github.com/millbus/millbus/retry"
	"github.com/millbus/millbus/saga"
	"github.com/millbus/millbus/store"
	"github.com/millbus/millbus/store/postgres"
	"github.com/millbus/millbus/transform"
	"github.com/millbus/millbus/transport"
	"github.com/millbus/millbus/transport/dbqueue"
	"github.com/millbus/millbus/transport/local"
	"github.com/millbus/millbus/transport/pubsub"
	"github.com/millbus/millbus/transport/rabbitmq"
	"github.com/millbus/millbus/versioning"
)

type (
	GeneratedEvent struct{}
	ChargeOrder    struct{ Cents int }
	OrderPaid      struct{ Receipt string }
	Throttled      struct {
		error
		RetryAfter time.Duration
	}
)

var (
	ctx           context.Context
	err           error
	db            *sqlx.DB
	tx            *sqlx.Tx
	b             *bus.Bus[*sqlx.Tx]
	l             *bus.TxConsumer[*sqlx.Tx]
	oldKey        []byte
	newKey        []byte
	changes       []PriceChanged
	mux           *http.ServeMux
	requireLogin  func(http.Handler) http.Handler
	newPayments   func(*sqlx.DB, transport.Transport) *bus.Bus[*sqlx.Tx]
	publisher     message.Publisher
	newSubscriber func(group string) (message.Subscriber, error)
	gateway       interface {
		Charge(ctx context.Context, idempotencyKey string, cents int) (string, error)
	}
)

func main() {}
