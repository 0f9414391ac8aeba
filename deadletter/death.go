package deadletter

import (
	"cmp"
	"encoding/json"
	"fmt"
	"time"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/internal/text"
)

// death is an element of the header x-death, which RabbitMQ writes when it dead-letters a message. The latest is first.
type death struct {
	Reason      string    `json:"reason"`
	Queue       string    `json:"queue"`
	Count       int       `json:"count"`
	Time        time.Time `json:"time"`
	Exchange    string    `json:"exchange"`
	RoutingKeys []string  `json:"routing-keys"`
}

var deathCauses = map[string]string{
	"rejected":       "a consumer rejected it",
	"expired":        "its time to live passed",
	"maxlen":         "the queue was full",
	"delivery_limit": "it reached the queue's delivery limit",
}

// listDeaths returns nothing for a letter with a failure of its own, or with a header that cannot be read.
func (l Letter) listDeaths() (deaths []death) {
	if l.IsDeadLetter() || l.Headers["x-death"] == "" || json.Unmarshal([]byte(l.Headers["x-death"]), &deaths) != nil {
		return nil
	}
	return deaths
}

func (l *Letter) readBrokerFailure() {
	if deaths := l.listDeaths(); len(deaths) > 0 {
		latest := deaths[0]
		l.ErrorType, l.FailedAt = text.Name("rabbitmq."+latest.Reason), latest.Time
		l.Error = fmt.Sprintf("the broker dead-lettered it from %s: %s", text.Name(latest.Queue), cmp.Or(deathCauses[latest.Reason], text.Name(latest.Reason)))
		if latest.Reason == "rejected" {
			l.Attempts = latest.Count
		}
	}
}

func (d death) addOrigin(headers contracts.Headers) {
	if d.Exchange != "" {
		headers[contracts.HeaderExchange] = d.Exchange
	}
	if len(d.RoutingKeys) > 0 && d.RoutingKeys[0] != "" {
		headers[contracts.HeaderRoutingKey] = d.RoutingKeys[0]
	}
}
