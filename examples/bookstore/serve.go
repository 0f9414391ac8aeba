package main

import (
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/millbus/millbus/dashboard"
	"github.com/millbus/millbus/examples/bookstore/internal/sandbox"
	"github.com/millbus/millbus/examples/bookstore/internal/web"
)

// servePaymentTimeout is shorter than the slow card's capture.
const servePaymentTimeout = 3 * time.Second

const serveText = `Catalog        %[1]s
Ordering       %[2]s
Notifications  %[3]s
Dashboard      %[4]s
Inventory      %[5]s
Payments       %[6]s

Change a price, and read Ordering's copy:
  curl -X PUT %[1]s/api/v1/admin/books/9780141439587/price -d '{"price": 219.90}'
  curl %[2]s/api/v1/books/9780141439587

Place an order that is confirmed, one that is declined, and one that times out after 3 s and is refunded after 5 s:
  curl %[2]s/api/v1/orders -d '{%[7]s}'
  curl %[2]s/api/v1/orders -d '{%[7]s, "card": "declined"}'
  curl %[2]s/api/v1/orders -d '{%[7]s, "card": "slow"}'

Follow them:
  curl %[2]s/api/v1/orders/ORDER_ID
  curl %[2]s/api/v1/books/9780141439587/availability
  curl %[6]s/api/v1/admin/payments
  curl %[2]s/metrics
  curl '%[4]s/?page=history&correlation_id=ORDER_ID'   # or open it in a browser

Cause a dead letter in Payments:
  curl %[2]s/api/v1/orders -d '{%[7]s, "card": "gatewayError"}'

Ctrl-C stops the services and deletes their data.
`

func serve(cmd *cobra.Command, databaseURL, brokerURL string) error {
	s, err := sandbox.Start(cmd.Context(), sandbox.Options{DatabaseURL: databaseURL, BrokerURL: brokerURL, PaymentTimeout: servePaymentTimeout})
	if err != nil {
		return err
	}
	site, err := web.Listen("127.0.0.1:0", dashboard.New(dashboard.Config{AllowActions: true},
		s.Catalog.Admin(), s.Ordering.Admin(), s.Inventory.Admin(), s.Payments.Admin(), s.Notifications.Admin()))
	if err != nil {
		return errors.Join(err, s.Close())
	}
	const order = `"customerEmail": "reader@example.com", "lines": [{"isbn": "9780141439587", "quantity": 2}]`
	fmt.Fprintf(cmd.OutOrStdout(), serveText, s.CatalogURL, s.OrderingURL, s.NotificationsURL, site.URL, s.InventoryURL, s.PaymentsURL, order)
	<-cmd.Context().Done()
	site.Close()
	return s.Close()
}
