package main

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"

	"github.com/millbus/millbus/contracts"
	"github.com/millbus/millbus/deadletter"
	"github.com/millbus/millbus/internal/text"
)

// binarySafeString is text from a message. In JSON it is a string, or {"base64": "…"} if it is not valid UTF-8.
type binarySafeString string

func (e binarySafeString) MarshalJSON() ([]byte, error) {
	if utf8.ValidString(string(e)) {
		return json.Marshal(string(e))
	}
	return json.Marshal(map[string][]byte{"base64": []byte(e)})
}

// writeJSON also escapes the characters that JSON allows bare and a terminal would act on.
func writeJSON(w io.Writer, before string, value any, after string) error {
	encoded, err := json.Marshal(value)
	if err != nil {
		return err
	}
	out := bytes.NewBufferString(before)
	for _, r := range string(encoded) {
		if unicode.IsGraphic(r) {
			out.WriteRune(r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			fmt.Fprintf(out, `\u%04x`, unit)
		}
	}
	out.WriteString(after)
	_, err = out.WriteTo(w)
	return err
}

// listing prints items as they come: as one JSON array, or as a table.
type listing struct {
	out   io.Writer
	table *tabwriter.Writer // nil for JSON
	count int
}

func (a *app) newListing(headings ...any) *listing {
	l := &listing{out: a.out}
	if !a.json {
		l.table = tabwriter.NewWriter(a.out, 0, 0, 2, ' ', 0)
		l.row(headings)
	}
	return l
}

func (l *listing) add(item any, cells ...any) error {
	l.count++
	switch {
	case l.table != nil:
		l.row(cells)
		if l.count%1000 == 0 {
			return l.table.Flush() // which bounds memory
		}
		return nil
	case l.count == 1:
		return writeJSON(l.out, "[\n", item, "")
	}
	return writeJSON(l.out, ",\n", item, "")
}

func (l *listing) row(cells []any) {
	texts := make([]string, len(cells))
	for i, cell := range cells {
		texts[i] = text.Printable(fmt.Sprint(cell), "")
	}
	fmt.Fprintln(l.table, strings.Join(texts, "\t"))
}

// end leaves a listing that failed unfinished, so that no script takes it for the whole.
func (l *listing) end(failure error) (err error) {
	switch {
	case failure != nil && l.count == 0:
	case l.table != nil:
		err = l.table.Flush()
	case failure != nil:
	case l.count == 0:
		_, err = io.WriteString(l.out, "[]\n")
	default:
		_, err = io.WriteString(l.out, "\n]\n")
	}
	if failure != nil {
		return failure
	}
	return err
}

func toBinarySafe(headers contracts.Headers) map[string]binarySafeString {
	safe := make(map[string]binarySafeString, len(headers))
	for key, value := range headers {
		safe[key] = binarySafeString(value)
	}
	return safe
}

// printMessage prints a message's id, further fields, its headers and its body.
func (a *app) printMessage(e contracts.Envelope, rows [][]any) error {
	fields := a.newListing("ID", e.ID)
	for _, row := range append(rows, []any{}, []any{"Headers"}) {
		fields.row(row)
	}
	for _, key := range slices.Sorted(maps.Keys(e.Headers)) {
		fields.row([]any{"  " + key, e.Headers[key]})
	}
	body, isReadable := deadletter.OpenBody(e, nil)
	if !isReadable {
		body = fmt.Appendf(nil, "(encrypted, %s)", text.Count(len(e.Body), "byte"))
	}
	return cmp.Or(fields.end(nil), a.result(nil, "\nBody\n%s", text.Body(body)))
}

// result prints the outcome of a command.
func (a *app) result(value any, format string, args ...any) error {
	if a.json {
		return writeJSON(a.out, "", value, "\n")
	}
	_, err := fmt.Fprintf(a.out, format+"\n", args...)
	return err
}

func ago(t time.Time) string {
	if t.IsZero() {
		return "-"
	}
	return text.Duration(time.Since(t))
}

func formatTenant(tenant string) string { return cmp.Or(text.Truncate(tenant, 40), "-") }

func formatTime(t time.Time) string {
	if t.IsZero() {
		return "-"
	}
	return t.UTC().Format(time.RFC3339)
}
