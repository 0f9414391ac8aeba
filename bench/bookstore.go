package main

import (
	"encoding/json"
	"fmt"
	"io"
	"log"
	"net/http"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/millbus/millbus/internal/testing/servers"
)

const books = 1000

// timeBookstore runs Catalog and Ordering as processes, and talks to them only over HTTP.
func timeBookstore() {
	program, remove := build("./examples/bookstore")
	defer remove()
	dir := filepath.Dir(program)
	table := newTable("Bookstore on\tprice changes answered\treaching Ordering's copy")
	defer table.Flush()
	for _, database := range []string{"postgres", "mysql", "sqlite"} {
		if !selected(*only, database) {
			continue
		}
		t := &benchmarkRun{setting: setting{database: database}}
		catalog, ordering := t.serve(program, dir, "catalog"), t.serve(program, dir, "ordering")
		version := 1
		awaitCopy := func() {
			forEachBook(func(isbn string) {
				waitUntil(func() bool {
					var book struct{ PriceVersion int }
					check(json.Unmarshal(request(http.MethodGet, ordering+"/api/v1/books/"+isbn, ""), &book))
					return book.PriceVersion == version
				})
			})
		}
		forEachBook(func(isbn string) {
			request(http.MethodPost, catalog+"/api/v1/admin/books", `{"isbn": "`+isbn+`", "title": "A", "price": 1, "currency": "TRY"}`)
		})
		awaitCopy()
		var answered, arrived series
		for range *rounds {
			const changes = 6
			startTime := time.Now()
			for range changes {
				forEachBook(func(isbn string) {
					request(http.MethodPut, catalog+"/api/v1/admin/books/"+isbn+"/price", `{"price": 2.50}`)
				})
			}
			answered, version = append(answered, rate(changes*books, startTime)), version+changes
			awaitCopy()
			arrived = append(arrived, rate(changes*books, startTime))
		}
		t.close()
		fmt.Fprintf(table, "%s\t%s\t%s\n", database, answered.median("%.0f/s"), arrived.median("%.0f/s"))
	}
}

func (t *benchmarkRun) serve(program, dir, service string) string {
	address := fmt.Sprint("127.0.0.1:", servers.FreePort())
	cmd := exec.Command(program, service, "--addr", address, "--db", t.newDatabase(dir, service), "--broker", brokerServer().URL)
	cmd.SysProcAttr = servers.ChildAttributes()
	ready := must(cmd.StdoutPipe())
	check(cmd.Start())
	must(ready.Read(make([]byte, 100)))
	t.onClose(func() {
		check(cmd.Process.Signal(syscall.SIGTERM))
		check(cmd.Wait())
	})
	return "http://" + address
}

func forEachBook(visit func(isbn string)) {
	var group sync.WaitGroup
	for writer := range standard.writerCount {
		group.Go(func() {
			for book := writer; book < books; book += standard.writerCount {
				visit(fmt.Sprintf("%013d", book))
			}
		})
	}
	group.Wait()
}

var client = &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: standard.writerCount}}

func request(method, url, body string) []byte {
	response, err := client.Do(must(http.NewRequest(method, url, strings.NewReader(body))))
	check(err)
	defer response.Body.Close()
	answer := must(io.ReadAll(response.Body))
	if response.StatusCode >= 300 && method != http.MethodGet {
		log.Panicf("%s %s: %s %s", method, url, response.Status, answer)
	}
	return answer
}
