package deadletter

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func getGroup(errorText string) *Group { return Letter{Failure: Failure{Error: errorText}}.group() }

func TestStatusAndErrorCodesSeparateGroups(t *testing.T) {
	for _, test := range []struct{ format, first, second string }{
		{"gateway answered %", "503", "402"},
		{"charge order 7: gateway responded with %.", "503", "402"},
		{"charge order 7: %", "503", "402"},
		{"% from the gateway", "503", "402"},
		{"POST /charges/81 %", "503 Service Unavailable", "402 Payment Required"},
		{"HTTP/1.1 %", "502", "504"},
		{"request failed (%)", "502", "504"},
		{"unexpected status code: %", "200", "499"},
		{"api error, StatusCode=%, RequestID=8f3a", "500", "429"},
		{"ERROR: violates a constraint (SQLSTATE %)", "23503", "23505"},
		{"ERROR: cannot run (SQLSTATE %)", "40P01", "42P01"},
		{"pq: violates a constraint (%)", "23503", "23505"},
		{"Error % (23000): cannot write", "1062", "1452"},
		{"Error 1105 (%): cannot write", "23000", "HY000"},
		{"constraint failed (%)", "1555", "2067"},
		{"convert: exit status %", "1", "137"},
		{"errno %", "104", "111"},
		{"rpc error: code = % desc = failed", "5", "14"},
		{"jsonrpc error code %", "-32601", "-32602"},
		{"%: cannot write", "ORA-00001", "ORA-02291"},
		{"% cannot write", "E11000", "E11001"},
		{`gateway: {"error_code": "%", "id": "ch_1"}`, "card_declined", "rate_limit"},
		{`gateway: {"status":%}`, "503", "402"},
		{strings.Repeat("a long text ", 40) + "(SQLSTATE %)", "23503", "23505"},
		{"two errors\ngateway answered %", "503", "402"},
	} {
		first := getGroup(strings.Replace(test.format, "%", test.first, 1))
		second := getGroup(strings.Replace(test.format, "%", test.second, 1))
		assert.NotEqual(t, first.ID, second.ID, test.format)
		assert.Contains(t, first.Error, test.first)
	}
}

func TestVariableValuesShareAGroup(t *testing.T) {
	for _, test := range []struct{ format, first, second string }{
		{"order % not found", "404", "503"},
		{"account %: unsupported operation", "404", "17"},
		{"gateway answered 503 for order %", "402", "8812"},
		{"gateway answered 503 after %", "500ms", "1.2s"},
		{"query returned % rows", "17", "18"},
		{"no stock of %", `"Emma"`, `"Error 404"`},
		{"no stock of %", "SKU-1234", "SKU-99871"},
		{"no account for %", "ann@example.com", "bob@example.com"},
		{"Error 1062 (23000): Duplicate entry '%' for key 'PRIMARY'", "a", "b"},
		{"error: % is unknown", "01a2e9a1-b44d-735e-a67f-dbe1a0bf6ef7", "08df6bbc-3436-f860-4ea3-161ab6db0000"},
		{"dial tcp %: connection refused", "127.0.0.1:503", "127.0.0.2:402"},
		{"order % " + strings.Repeat("a long text ", 40), "1", "123456"},
	} {
		first := getGroup(strings.Replace(test.format, "%", test.first, 1))
		second := getGroup(strings.Replace(test.format, "%", test.second, 1))
		assert.Equal(t, first, second)
	}
}
