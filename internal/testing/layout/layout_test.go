// Package layout checks which packages import which.
package layout

import (
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const module = "github.com/millbus/millbus/"

// dependencies maps each of the module's packages to all that it links in.
func dependencies(t *testing.T) map[string][]string {
	listing, err := exec.Command("go", "list", "-f", `{{.ImportPath}} {{join .Deps " "}}`, module+"...").Output()
	require.NoError(t, err)
	all := map[string][]string{}
	for line := range strings.Lines(string(listing)) {
		fields := strings.Fields(line)
		all[strings.TrimPrefix(fields[0], module)] = fields[1:]
	}
	require.Contains(t, all, "bus")
	return all
}

func hasPrefix(name string, prefixes ...string) bool {
	return slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(name, prefix) })
}

func TestImports(t *testing.T) {
	drivers := map[string][]string{
		"github.com/jackc/pgx":           {"store/postgres", "store/dburl", "transport/brokerurl", "bus/bustest/pgtest"},
		"github.com/go-sql-driver/mysql": {"store/mysql", "store/dburl", "transport/brokerurl"},
		"modernc.org/sqlite":             {"store/sqlite", "store/dburl", "transport/local", "transport/brokerurl", "bus/bustest", "bus/bustest/pgtest"},
		"github.com/rabbitmq/amqp091-go": {"transport/rabbitmq", "transport/brokerurl"},
		"github.com/lib/pq":              nil,
		"go.opentelemetry.io/otel/sdk":   nil,
	}
	for name, linked := range dependencies(t) {
		if name == "examples/bookstore/contracts" {
			assert.False(t, slices.ContainsFunc(linked, func(dep string) bool { return strings.HasPrefix(dep, "github.com/") }),
				"the Bookstore's contracts import only the standard library")
		}
		if hasPrefix(name, "examples/", "cmd/", "internal/") { // the library's own helpers are checked through their users
			continue
		}
		if !hasPrefix(name, "bus", "saga") {
			assert.NotContains(t, linked, module+"bus", name)
		}
		for driver, allowed := range drivers {
			if slices.ContainsFunc(linked, func(dep string) bool { return strings.HasPrefix(dep, driver) }) {
				assert.Contains(t, allowed, name, "links %s", driver)
			}
		}
	}
}

func TestTheBookstoreUsesOnlyThePublicAPI(t *testing.T) {
	imports, err := exec.Command("go", "list", "-f", `{{join .Imports "\n"}}`, module+"examples/...").Output()
	require.NoError(t, err)
	assert.Contains(t, string(imports), module+"bus")
	assert.NotContains(t, string(imports), module+"internal")
}

func TestExamplesImportNothingInternal(t *testing.T) {
	files, err := exec.Command("go", "list", "-f", `{{range .XTestGoFiles}}{{$.Dir}}/{{.}}
{{end}}`, module+"...").Output()
	require.NoError(t, err)
	exampleFileCount := 0
	for file := range strings.Lines(string(files)) {
		source, _ := os.ReadFile(strings.TrimSpace(file)) // a package without tests gives an empty line
		if strings.Contains(string(source), "\nfunc Example") {
			exampleFileCount++
			assert.NotContains(t, string(source), module+"internal/", file)
		}
	}
	assert.Greater(t, exampleFileCount, 10)
}
