package tour

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/millbus/millbus/examples/bookstore/ordering"
)

func (t *tour) do(what string, action func() error) {
	if t.err == nil {
		fmt.Fprintf(t.out, "    do    %s\n", what)
		t.err = action()
	}
}

// expect reads until it gets what it wants, and prints that.
func (t *tour) expect(what, expected string, read func() (string, error)) {
	if t.err != nil {
		return
	}
	var got string
	got, t.err = backoff.Retry(t.ctx, func() (string, error) {
		got, err := read()
		if err == nil && got != expected {
			err = fmt.Errorf("%s: got %s, expected %s", what, got, expected)
		}
		return got, err
	}, backoff.WithBackOff(backoff.NewConstantBackOff(10*time.Millisecond)), backoff.WithMaxElapsedTime(30*time.Second))
	if t.err == nil {
		fmt.Fprintf(t.out, "    read  %s: %s\n", what, got)
	}
}

func (t *tour) request(method, url, body string, wantStatus int) ([]byte, error) {
	request, err := http.NewRequestWithContext(t.ctx, method, url, strings.NewReader(body))
	if err != nil {
		return nil, err
	}
	request.Close = true
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	answer, err := io.ReadAll(response.Body)
	if err == nil && response.StatusCode != wantStatus {
		err = fmt.Errorf("%s %s answered %s: %s", method, url, response.Status, answer)
	}
	return answer, err
}

func (t *tour) call(method, service, path, body string, wantStatus int) {
	t.do(method+" "+path+" "+body, func() error {
		_, err := t.request(method, service+path, body, wantStatus)
		if err == nil {
			fmt.Fprintf(t.out, "    read  the answer: %d\n", wantStatus)
		}
		return err
	})
}

func (t *tour) setPrice(isbn, amount string) {
	t.call(http.MethodPut, t.CatalogURL, "/api/v1/admin/books/"+isbn+"/price", `{"price": `+amount+`}`, http.StatusNoContent)
}

func (t *tour) expectCopy(isbn, expected string) {
	t.expect("Ordering's copy", expected, func() (string, error) {
		var b ordering.BookView
		answer, err := t.request(http.MethodGet, t.OrderingURL+"/api/v1/books/"+isbn, "", http.StatusOK)
		if err == nil {
			err = json.Unmarshal(answer, &b)
		}
		return fmt.Sprintf("%q (v%d) at %s %s (v%d)", b.Title, b.TitleVersion, b.Price, b.Currency, b.PriceVersion), err
	})
}

func (t *tour) expectOutbox(pending int) {
	t.expect("messages in Catalog's outbox", strconv.Itoa(pending), func() (string, error) {
		backlog, err := t.Catalog.Outbox().Backlog(t.ctx)
		return strconv.Itoa(backlog.Pending), err
	})
}

func (t *tour) expectDeadLetters(count int) {
	t.expect("dead letters", strconv.Itoa(count), func() (string, error) {
		depth, err := t.Ordering.CatalogEvents.DeadLetters().Depth(t.ctx)
		return strconv.Itoa(depth), err
	})
}
